"""The decisions that only roles which stand alone make."""

from itertools import repeat

from kvferry.launcher.standalone.advice import ScalingAdvice
from kvferry.launcher.standalone.known_models import KnownModels
from kvferry.protocol.control import Loads, Membership, ModelLoad, PoolStatus
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.supervisor.controller import Controller

A, B, NEW_B = Pool("a", "1"), Pool("b", "1"), Pool("b", "2")
SQL = LoraAdapter("sql", "a", "/sql", "digest")


def served(known, present, loaded, now, adapters=()):
    membership = Membership(pools=tuple(map(PoolStatus, present)), adapters=adapters)
    membership = known.complete(membership, set(loaded), now)
    return [*(status.pool for status in membership.pools), *membership.adapters]


def test_a_model_and_its_adapters_outlive_its_instances_for_a_while():
    known = KnownModels(None, kept_s=300)
    assert served(known, [B, A], [], 0, (SQL,)) == [A, B, SQL]
    assert served(known, [B], [A, B], 10) == [B, A, SQL]
    assert served(known, [B], [A, B], 309) == [B, A, SQL]
    assert served(known, [B], [A, B], 310) == [B]
    assert served(known, [], [B], 400) == served(known, [], [B], 9999) == [B]


def test_the_default_model_stays_first_until_its_next_version_has_loaded():
    known = KnownModels("b", kept_s=300)
    assert served(known, [A], [], 0) == [Pool("b"), A]  # So that no other model answers for it.
    assert served(known, [A, B], [], 0) == [B, A]
    assert served(known, [A], [A, B], 1) == served(known, [A], [A, B], 9999) == [B, A]
    assert served(known, [A, NEW_B], [A, B], 9999) == [B, NEW_B, A]
    assert served(known, [A, NEW_B], [A, B, NEW_B], 9999) == [NEW_B, A]


def test_each_model_is_advised_by_its_own_load_bounds_and_unit_size():
    controller = Controller(scheduling := SchedulerSettings(), repeat(""))
    controller.adopt("instance", ["a0", "a1"], None, 0, pool=A)
    controller.adopt("instance", ["b0"], None, 0, pool=B)
    controller.adopt("instance", ["c0"], None, 0, pool=Pool("c", "1"))
    own = {"b": SizeSettings(max_instances=7)}
    advice = ScalingAdvice(SizeSettings(max_instances=5), own, scheduling)
    busy = ModelLoad(pd_roles={"mixed": 20})
    for now in range(60):
        advice.update(controller, Loads({"a": busy, "b": busy}), now)
    assert advice.desired == {"a": 4, "b": 7, "c": 1}

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from kvferry.engines.sim.profile import BUILT_IN
from kvferry.scheduler.autoscaler import Autoscaler
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.simulator.replay import Scenario, replay
from kvferry.simulator.workloads.figures import RunMetrics
from kvferry.simulator.workloads.settings import GoalSettings, WorkloadSettings
from kvferry.simulator.world import WorldSettings


def test_scaling_in_drains_the_emptiest_unit_without_waiting_for_its_requests(make_cluster):
    world = make_cluster(3)
    requests = [world.running(tokens, 300) for tokens in (3000, 500, 2000)]
    world.scale(2, "")
    world.run_until(lambda: len(world.units) == 2, within_s=1)
    world.assert_all_finish_undisturbed(*requests)
    assert [len(request.attempts) for request in requests] == [1, 2, 1]
    assert (requests[1].attempts[1].reason, requests[1].attempts[1].computed_tokens) == ("drain", 1)


def test_a_unit_that_is_still_starting_goes_first(make_cluster):
    world = make_cluster(2)
    world.scale(3, "")
    world.scale(2, "")
    assert [unit.is_ready for unit in world.units] == [True, True]


def test_scaling_keeps_the_pd_ratio(make_cluster):
    world = make_cluster(2, 1, scheduling={"disaggregate": "static", "pd_ratio": "1:2"})
    for instances, prefill in (9, 3), (6, 2), (2, 1):
        world.scale(instances, "")
        world.run_for(2)
        pd_roles = [unit.pd_role for unit in world.units]
        assert (len(pd_roles), pd_roles.count("prefill")) == (instances, prefill)


def test_a_restart_replaces_every_unit_one_at_a_time(make_cluster):
    world = make_cluster(6, 3, size={"unit_size": 2})
    requests, old = [world.running(500, 400) for _ in range(12)], list(world.instances.values())

    def is_over():
        ready = sum(unit.is_ready for unit in world.units)
        assert ready >= 2
        return ready == 3 and not any(instance.is_alive for instance in old)

    world.restart()
    world.run_until(is_over, within_s=12)
    world.assert_all_finish_undisturbed(*requests)
    assert {(a.reason, a.computed_tokens) for r in requests for a in r.attempts[1:]} == {
        ("drain", 1)
    }


def sizes_under(load, seconds, startup_s=60, first=4, unit=1):
    autoscaler = Autoscaler(InstanceCounts(unit, 2, first, 40), SizeSettings(), SchedulerSettings())
    sizes = [first]
    for now in range(seconds):
        scale = autoscaler.decide(
            loads if isinstance(loads := load(now), dict) else {"mixed": loads},
            sizes[-1],
            startup_s,
            now,
        )
        sizes.append(scale.instances if scale else sizes[-1])
    return sizes


@pytest.mark.parametrize("startup_s", [30, 60, 240])
def test_on_a_rising_load_an_instance_is_asked_for_a_start_up_ahead(startup_s):
    def load(now):
        return 2 + now / 100

    sizes = sizes_under(load, 2400, startup_s)
    for now in range(1200, 2400):
        assert load(now) < sizes[now - startup_s] < 1.6 * load(now)


@pytest.mark.parametrize("mean", [3.2, 4, 7.7, 16])
def test_noise_doesnt_make_it_flap(mean):
    random = Random(0)
    noise = [random.gauss(1, 0.05) for _ in range(200)]
    sizes = sizes_under(lambda now: mean * noise[now // 20], 4000)[400:]
    grows = [after > before for before, after in pairwise(sizes) if after != before]
    assert sum(one != other for one, other in pairwise(grows)) <= 2, "turns in an hour"


def test_pd_roles_that_dont_share_get_the_size_whose_split_suits_both():
    sizes = sizes_under(lambda now: {"prefill": 0.1, "decode": 1.0}, 2000, first=8)
    assert set(sizes[500:]) == {4}, "3 would have only one to decode"


def test_scaling_in_keeps_a_pd_role_whose_only_unit_is_restarting(make_cluster):
    world = make_cluster(3, scheduling={"disaggregate": "static", "pd_ratio": "1:2"})
    world.kill("i0-0")
    world.scale(2, "")
    world.run_for(1)
    assert [unit.pd_role for unit in world.units] == ["prefill", "decode"]


def test_a_restart_waits_for_a_unit_that_is_down_already(make_cluster):
    world = make_cluster(2)
    world.kill("i1-1")
    world.restart()
    world.run_until(lambda: not world.instances["i0-0"].is_alive)
    assert world.units[1].is_ready


def test_it_stays_within_its_bounds_in_whole_units():
    sizes = sizes_under(lambda now: 1000 * (now < 100), 2000, unit=2)
    assert (max(sizes), sizes[-1]) == (40, 2)
    assert all(size % 2 == 0 for size in sizes)


def test_the_cluster_follows_a_load_that_swings():
    workload = WorkloadSettings(None, "chat", 0.5, "1,1,4,4,1,1", 1500, 1400)
    settings = WorldSettings(BUILT_IN["a10-7b"], size=SizeSettings(1, 1, 8))
    scaled = Scenario(workload.arrivals(), 2, settings)
    fixed = replace(scaled, instances=4, settings=replace(settings, size=SizeSettings()))
    scaled, fixed = replay(scaled), replay(fixed)
    counts = [len(sample.held) for sample in scaled.samples]
    assert counts[-1] <= 2 < 4 <= max(counts)
    assert scaled.instance_seconds < 0.8 * fixed.instance_seconds
    assert RunMetrics.of(scaled.records, GoalSettings()).good > 0.95

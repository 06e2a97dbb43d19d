"""Simulation testing, and proof that its checks can fail."""

import inspect
import re
import sys
import textwrap

import pytest

from kvferry.gateway.state.request_state import RequestState
from kvferry.instance.step_core import StepCore
from kvferry.scheduler.tenants.tracker import TenantTracker
from kvferry.simulator.fuzz import check_seed

SEEDS = range(400)


def first_failure():
    return next((f"seed {s}: {problem}" for s in SEEDS if (problem := check_seed(s))), None)


def test_hundreds_of_seeds_pass():
    assert first_failure() is None, "`kvferry fuzz --seed N` replays it"


def test_a_hand_off_never_waits_for_the_adapter_slot_of_a_prompt_that_waits_for_it():
    story = []
    assert check_seed(9316, log=story.append) is None
    assert "disaggregation adaptive" in "".join(story), "the seed no longer tells that story"


def test_a_seed_replays_exactly():
    first, second = [], []
    check_seed(5, log=first.append), check_seed(5, log=second.append)
    assert len(first) > 3
    assert first == second


@pytest.mark.parametrize(
    ("owner", "method", "right", "wrong", "caught"),
    [
        pytest.param(
            RequestState,
            "on_delta",
            "attempt.id != delta.attempt",
            "False",
            "from an old attempt",
            id="the attempt check",
        ),
        pytest.param(
            RequestState,
            "_release_stopped",
            "_release(attempt)",
            "[]",
            "left over: .*blocks held",
            id="the lease after a stop",
        ),
        pytest.param(
            RequestState,
            "_abandon",
            "Send(place.instance, Release(place.attempt)),",
            "",
            "left over: .*blocks held",
            id="the lease on prefetched blocks",
        ),
        pytest.param(StepCore, "fetched", "[count - 1]", "[-1]", "differs", id="a copy cut short"),
        pytest.param(
            RequestState,
            "on_place",
            "actions += self.submit(now)",
            "pass",
            "starved",
            id="a declined placement",
        ),
        pytest.param(
            TenantTracker,
            "on_usage",
            "used.is_over",
            "False",
            "left over: .*tenants' requests",
            id="the end of a tenant's request",
        ),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, owner, method, right, wrong, caught):
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), broken := {})
    monkeypatch.setattr(owner, method, broken[method])
    assert re.search(caught, first_failure() or "every seed passed")

import math

import pytest

from kvferry.gateway.state.request_state import Stage
from kvferry.protocol.messages import SCHEDULER


@pytest.mark.parametrize("prompt_tokens", [1, *range(1992, 2008)])
def test_a_migration_recomputes_one_token_and_pauses_for_under_two_steps(world, prompt_tokens):
    request = world.running(prompt_tokens)
    assert world.migration_answer(request, to="b") is None
    moved = request.attempts[1]
    assert (moved.instance, moved.reason, moved.computed_tokens) == ("b", "manual", 1)
    assert moved.reused_tokens == prompt_tokens + moved.first_index - 1
    assert moved.pause_s < 2 * 0.030
    world.assert_all_finish_undisturbed(request)


FAULTS = {
    "source killed": lambda world, request: world.node("a").kill(),
    "destination killed": lambda world, request: world.node("b").kill(),
    "both killed": lambda world, request: [world.node(name).kill() for name in "ab"],
    "source refuses": lambda world, request: take_leases_back(world, "a"),
    "destination refuses": lambda world, request: take_leases_back(world, "b"),
    "source frozen": lambda world, request: freeze(world, "a", 7),
    "destination frozen": lambda world, request: freeze(world, "b", 7),
    "source hiccups": lambda world, request: freeze(world, "a", 3),
    "destination hiccups": lambda world, request: freeze(world, "b", 3),
    "gateway loses source": lambda world, request: cut(world, "g", "a"),
    "gateway loses destination": lambda world, request: cut(world, "b", "g"),
    "gateway loses scheduler": lambda world, request: cut(world, "g", SCHEDULER),
    "scheduler loses destination": lambda world, request: cut(world, SCHEDULER, "b"),
    "no copy gets through": lambda world, request: cut(world, "a", "b"),
    "scheduler restarts": lambda world, request: world.restart_scheduler(),
    "source drained": lambda world, request: world.drain("a"),
    "destination drained": lambda world, request: world.drain("b"),
}
NOTICED_AT_ONCE = "killed", "refuses", "drained", "restarts"


def freeze(world, name, for_s):
    world.node(name).freeze()
    world.clock.after(for_s, world.node(name).wake)


def take_leases_back(world, name):
    """As an instance does when it runs short, or when their time is up."""
    instance = world.node(name)
    instance.perform(instance.role.tick(math.inf))


def cut(world, one, other):
    world.network.cut(world.node(one), world.node(other), for_s=7)


def every_moment_of_a_migration(make_world):
    """A fresh world for each event from the operator's asking to just past the answer."""
    stages, events, is_over = set(), 0, False
    while not is_over:
        world = make_world("abc", link_gb_per_s=1)
        request = world.running(prompt_tokens=100, output_tokens=20)
        world.migrate(request, to="b")
        for _ in range(events):
            world.clock.advance()
        stages.add(request.migration and request.migration.stage)
        is_over = request.request.id in world.migrations
        yield world, request
        events += 1
    assert stages == {None, *Stage} - {Stage.HANDOFF_PREFETCHING}


def every_moment_of_a_handoff(make_world):
    """The same, from the arrival of a prompt that takes three steps."""
    stages, events, is_over = set(), 0, False
    while not is_over:
        world = make_world("abc", scheduling={"disaggregate": "static"}, max_num_batched_tokens=40)
        request = world.submit(prompt_tokens=100, output_tokens=5)
        for _ in range(events):
            world.clock.advance()
        stages.add(request.migration and request.migration.stage)
        is_over = len(request.output) > 1
        yield world, request
        events += 1
    assert stages == {None, Stage.HANDOFF_PREFETCHING}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_survives_a_fault_at_any_moment_of_its_handoff(make_world, fault):
    for world, request in every_moment_of_a_handoff(make_world):
        FAULTS[fault](world, request)
        world.run_for(0 if fault.endswith(NOTICED_AT_ONCE) else 8)
        world.assert_all_finish_undisturbed(request)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_survives_a_fault_at_any_moment_of_its_migration(make_world, fault):
    for world, request in every_moment_of_a_migration(make_world):
        FAULTS[fault](world, request)
        world.run_for(0 if fault.endswith(NOTICED_AT_ONCE) else 8)
        world.assert_all_finish_undisturbed(request)
        assert request.request.id in world.migrations


def test_a_cancel_at_any_moment_of_a_migration_leaves_nothing(make_world):
    for world, request in every_moment_of_a_migration(make_world):
        world.cancel(request)
        delivered = list(request.output)
        world.run_for(0.2)
        assert world.leftovers() == []
        assert request.output == delivered
        assert world.endings[request.request.id] == 1
        assert request.request.id in world.migrations


def test_a_gateway_dying_at_any_moment_of_a_migration_leaves_nothing(make_world):
    for world, _ in every_moment_of_a_migration(make_world):
        world.node("g").kill()
        world.run_for(0.2)
        assert world.leftovers() == []


@pytest.mark.parametrize("ending", ["cancel", "dead gateway"])
def test_a_handoff_that_is_given_up_at_any_moment_leaves_nothing(make_world, ending):
    for world, request in every_moment_of_a_handoff(make_world):
        world.cancel(request) if ending == "cancel" else world.node("g").kill()
        world.run_for(0.2)
        assert world.leftovers() == []


@pytest.mark.parametrize("output_tokens", range(4, 12))
def test_a_request_may_finish_while_it_migrates(world, output_tokens):
    request = world.running(output_tokens=output_tokens)
    answer = world.migration_answer(request, to="b")
    assert answer == (None if len(request.attempts) == 2 else "it ended first")
    world.assert_all_finish_undisturbed(request)


def test_a_request_migrates_in_the_middle_of_its_prefill(make_world):
    world = make_world(max_num_batched_tokens=100)
    request = world.submit(prompt_tokens=5000)
    world.run_for(0.5)
    assert world.migration_answer(request, to="b") is None
    assert request.attempts[1].first_index == 0
    assert request.attempts[1].reused_tokens > 500
    world.assert_all_finish_undisturbed(request)


def test_a_request_leaves_an_engine_that_is_stuck_with_its_blocks(world):
    request = world.running()
    world.instances["a"].is_stuck = True
    assert world.migration_answer(request, to="b") is None
    assert request.attempts[1].computed_tokens == 1
    world.node("a").kill()
    world.assert_all_finish_undisturbed(request)


def test_a_migration_that_is_too_slow_is_dropped_unnoticed(make_world):
    world = make_world(link_gb_per_s=0.1, requests={"migration_timeout_s": 0.5})
    request = world.running(output_tokens=100)
    assert world.migration_answer(request, to="b") == "copying its blocks took too long"
    world.assert_all_finish_undisturbed(request)
    assert len(request.attempts) == 1


def test_a_migration_that_cant_be_made_says_why(make_world):
    world = make_world(kv_blocks=100)
    request, neighbour = world.running(1000), world.running(1000)
    assert world.migration_answer(request, to="a") == "it already runs on a"
    assert world.migration_answer(request, to="b") == "b has no room for it"
    assert world.migration_answer(request, to="z") == "z isn't an instance that is ready"
    assert world.migration_answer(request) == "no other instance is ready and has room for it"
    queued = world.submit(1000)
    assert world.migration_answer(queued) == "it is queued, and runs nowhere yet"
    world.assert_all_finish_undisturbed(request, neighbour, queued)


def test_a_request_migrates_without_prefix_caching(make_world):
    world = make_world(requests={"enable_prefix_caching": False})
    request = world.running()
    assert world.migration_answer(request) is None
    assert request.attempts[1].computed_tokens == 1
    world.assert_all_finish_undisturbed(request)
    again = world.running(prompt=request.request.prompt)
    assert again.attempts[0].reused_tokens == 0


def test_a_drain_moves_every_request_with_its_blocks(make_world):
    world = make_world("abc")
    requests = [world.running(output_tokens=150) for _ in range(9)]
    leaving = [request for request in requests if request.current.instance == "a"]
    world.drain("a")
    world.run_until(lambda: not world.node("a").is_alive, within_s=1)
    world.assert_all_finish_undisturbed(*requests)
    assert leaving
    for request in leaving:
        assert (request.attempts[1].reason, request.attempts[1].computed_tokens) == ("drain", 1)


def test_a_drain_with_nowhere_to_go_requeues_at_its_deadline(make_world):
    world = make_world("a", scheduling={"drain_timeout_s": 2})
    request = world.running(output_tokens=200)
    world.drain("a")
    world.run_for(1.9)
    assert request.current
    world.run_until(lambda: not world.node("a").is_alive, within_s=0.5)
    world.add_instance("b")
    world.assert_all_finish_undisturbed(request)
    assert [attempt.reason for attempt in request.attempts] == ["dispatch", "drain"]

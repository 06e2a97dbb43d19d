"""Slots for adapters. On the sim engine, a wrong adapter or another's KV changes the answer."""

import random

import pytest

from kvferry.protocol.messages import Load
from kvferry.protocol.types import LoraAdapter

A, B, C = (LoraAdapter(name, "", name, f"digest of {name}") for name in "abc")


def note_loads(world, instance, broken=()):
    """Returns a list that gains each adapter that the instance is asked to load."""
    node, loads = world.instances[instance], []
    load = node._load_adapter

    def load_or_fail(adapter):
        loads.append(adapter)
        if adapter in broken:
            node.perform(node.role.adapter_failed(adapter.digest, "It changed.", world.clock.now))
        else:
            load(adapter)

    node._load_adapter = load_or_fail
    return loads


def test_a_prefix_is_reused_only_under_its_own_adapter(make_world):
    world, states = make_world("a"), []
    for adapter in None, A, B, A:
        states.append(world.submit(prompt=[7] * 100, adapter=adapter))
        world.assert_all_finish_undisturbed(states[-1])
    assert [state.cached_tokens for state in states] == [0, 0, 0, 96]
    assert len({tuple(world.undisturbed(state.request)) for state in states[:3]}) == 3


def test_the_least_recently_used_makes_way_and_the_scheduler_is_told(make_world):
    world, reports = make_world("a", engine={"max_loras": 2}), []
    loads, handle = note_loads(world, "a"), world.scheduler.role.handle

    def note(sender, message, now):
        if isinstance(message, Load) and message.adapters is not None:
            reports.append("".join(sorted(digest[-1] for digest in message.adapters)))
        return handle(sender, message, now)

    world.scheduler.role.handle = note
    for adapter in A, B, A, C, A:
        world.assert_all_finish_undisturbed(world.submit(50, 5, adapter=adapter))
    assert (loads, reports) == ([A, B, C], ["a", "ab", "a", "ac"])


def test_a_busy_adapter_starves_no_other_and_the_base_waits_for_none(make_world):
    world = make_world("a", engine={"max_loras": 1})
    first = world.running(50, 100, adapter=A)
    other = world.submit(50, 20, adapter=B)
    world.run_for(0.1)
    later, base = world.submit(50, 100, adapter=A), world.submit(50, 20)
    world.assert_all_finish_undisturbed(first, other, later, base)
    assert base.last_token_at < first.last_token_at < other.first_token_at
    assert other.last_token_at < later.first_token_at


def test_a_migration_stops_its_source_only_once_the_adapter_is_at_the_destination(world):
    state = world.running(adapter=A)
    assert world.migration_answer(state) is None
    world.assert_all_finish_undisturbed(state)
    assert state.attempts[-1].computed_tokens == 1
    assert state.attempts[-1].pause_s < 0.1  # which a load takes


def test_a_request_stays_if_its_adapter_fails_at_the_destination(world):
    state = world.running(adapter=A)
    loads = note_loads(world, "b" if state.current.instance == "a" else "a", broken=[A])
    assert world.migration_answer(state)
    world.assert_all_finish_undisturbed(state)
    assert (loads, len(state.attempts)) == ([A], 1)


def test_an_idle_prefix_moves_with_its_adapter_and_takes_no_slot(make_world):
    world = make_world("a")
    world.assert_all_finish_undisturbed(first := world.submit(2000, 5, adapter=A))
    world.add_instance("b")
    loads, prefixes = note_loads(world, "b"), world.instances["b"].role._prefixes
    world.run_for(0.1)
    world.drain("a")
    world.run_until(lambda: not world.node("a").is_alive)
    assert ([prefixes.export(name, 0).adapter for name in prefixes._prefixes], loads) == ([A], [])
    second = world.submit(prompt=first.request.prompt + first.output, adapter=A)
    world.assert_all_finish_undisturbed(second)
    assert second.cached_tokens == 2000


def test_hand_offs_take_turns_at_one_slot(make_world):
    world = make_world(scheduling={"disaggregate": "static"}, engine={"max_loras": 1})
    states = [world.submit(adapter=adapter) for adapter in (A, B, None, C, A, B)]
    world.assert_all_finish_undisturbed(*states)
    assert {state.attempts[-1].reason for state in states} == {"handoff"}
    assert {state.attempts[-1].computed_tokens for state in states} == {1}


def test_an_adapter_that_cant_be_loaded_fails_only_its_own_requests(make_world):
    world = make_world("a", engine={"max_loras": 1})
    note_loads(world, "a", broken=[A])
    *doomed, good, base = (world.submit(adapter=adapter) for adapter in (A, A, B, None))
    world.assert_all_finish_undisturbed(good, base)
    assert [state.end.message for state in doomed] == ["It changed."] * 2


@pytest.mark.parametrize("policy", ["ferry", "round-robin"])
@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_all_finish_when_slots_and_blocks_are_both_short(make_world, policy, mode):
    engine, rng, states = {"max_loras": 1, "preemption_mode": mode}, random.Random(0), []
    world = make_world("abc", policy=policy, engine=engine, kv_blocks=24)
    for _ in range(40):
        adapter = rng.choice([None, A, B, C])
        states.append(world.submit(rng.randint(20, 100), rng.randint(40, 120), adapter=adapter))
        world.run_for(0.05)
        if not (state := rng.choice(states)).end:
            world.migrate(state)
    world.instances["c"].kill()
    world.assert_all_finish_undisturbed(*states)
    assert any(state.preemptions for state in states if state.request.adapter)


def test_requests_go_where_their_adapter_is_until_that_instance_is_busy(make_world):
    world = make_world("abcd")
    light = [world.running(100, 200, adapter=adapter) for adapter in (A, B, A, B, A, B)]
    homes = {(state.request.adapter, state.current.instance) for state in light}
    assert len(homes) == len({instance for _, instance in homes}) == 2

    burst = [world.submit(1500, 5, adapter=A) for _ in range(8)]
    world.assert_all_finish_undisturbed(*light, *burst)
    assert {state.attempts[0].instance for state in burst} == set("abcd")

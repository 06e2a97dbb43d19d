"""Host memory and lookahead, in virtual time."""

import pytest

from kvferry.gateway.recorder import outcome_of
from kvferry.protocol.types import Delta

SWAP = {"preemption_mode": "swap"}


def crowded(make_world, instances="a", policy="ferry", **engine):
    world = make_world(instances, policy=policy, kv_blocks=40, engine=SWAP | engine)
    requests = [world.submit(100, 300) for _ in range(4 * len(instances))]
    world.run_until(lambda: any(request.preemptions for request in requests))
    return world, requests, next(request for request in requests if request.preemptions)


@pytest.mark.parametrize("policy", ["ferry", "llumnix", "round-robin"])
def test_a_swapped_request_goes_on_without_recomputing(make_world, policy):
    world, requests, victim = crowded(make_world, policy=policy)
    world.assert_all_finish_undisturbed(*requests)
    assert victim.swaps == victim.preemptions
    assert len(victim.attempts) == 1


def test_one_that_the_host_has_no_room_for_goes_back_to_the_queue(make_world):
    world, requests, victim = crowded(make_world, swap_blocks=2)
    world.assert_all_finish_undisturbed(*requests)
    assert (victim.swaps, victim.attempts[1].reason) == (0, "preempt")


def test_a_swapped_request_migrates_from_host_memory(make_world):
    world, requests, victim = crowded(make_world, policy="round-robin")
    world.add_instance("b")
    world.run_for(0.1)
    assert world.migration_answer(victim, to="b") is None
    assert victim.attempts[-1].computed_tokens == 1
    world.assert_all_finish_undisturbed(*requests)


def test_a_swapped_request_survives_its_instance(make_world):
    world, requests, victim = crowded(make_world, "ab")
    world.node(victim.current.instance).kill()
    world.assert_all_finish_undisturbed(*requests)


def test_a_prefix_that_was_evicted_to_the_host_still_draws_its_request(make_world):
    world = make_world("ab", kv_blocks=40, engine=SWAP)
    firsts = [world.submit(500, 5) for _ in range(2)]
    world.assert_all_finish_undisturbed(*firsts)
    world.assert_all_finish_undisturbed(*[world.submit(600, 5) for _ in range(2)])
    for first in reversed(firsts):
        world.assert_all_finish_undisturbed(
            second := world.submit(prompt=[*first.request.prompt, 1])
        )
        assert second.attempts[0].instance == first.attempts[0].instance
        assert second.cached_tokens == 496
        tiers = outcome_of(second)["tiers"]
        assert tiers["host"] > 400
        assert tiers["host"] + tiers.get("device", 0) == 496


def test_a_gap_is_the_time_between_steps_however_many_tokens_they_yield(world):
    request = world.submit(10, 50)
    world.run_until(lambda: request.output)
    before, attempt = request.last_token_at, request.current.id
    request.on_delta(Delta("r0", attempt, 1, [7, 7, 7], None), before + 0.3)
    assert request.worst_gap_s == pytest.approx(0.3)


def test_a_stream_goes_on_while_another_request_swaps_in(make_world):
    world = make_world("a", kv_blocks=80, swap_gb_per_s=0.1, engine=SWAP)
    world.assert_all_finish_undisturbed(first := world.submit(500, 5))
    world.assert_all_finish_undisturbed(world.submit(1200, 5))
    stream = world.submit(10, 300)
    world.run_until(lambda: stream.output)
    second, began = world.submit(prompt=[*first.request.prompt, 1]), world.clock.now
    world.run_until(lambda: second.output)
    swap_s = world.instances["a"].engine.profile.swap_s(outcome_of(second)["tiers"]["host"] // 16)
    assert world.clock.now - began > swap_s > 5 * stream.worst_gap_s
    world.assert_all_finish_undisturbed(stream, second)


def test_a_request_that_is_cancelled_while_it_swaps_in_leaves_a_sound_cache(make_world):
    world = make_world("a", kv_blocks=40, swap_gb_per_s=0.1, engine=SWAP)
    world.assert_all_finish_undisturbed(first := world.submit(500, 5))
    world.assert_all_finish_undisturbed(world.submit(600, 5))
    cancelled = world.submit(prompt=[*first.request.prompt, 1])
    world.run_until(lambda: world.instances["a"].role.pool.background)
    world.cancel(cancelled)
    world.assert_all_finish_undisturbed(world.submit(prompt=[*first.request.prompt, 2]))


def test_a_stream_isnt_preempted_for_blocks_that_a_cancelled_swap_still_holds(make_world):
    settings = {"swap_gb_per_s": 0.1, "engine": SWAP | {"watermark": 0}}
    world = make_world("a", policy="round-robin", kv_blocks=40, **settings)
    world.assert_all_finish_undisturbed(world.submit(630, 1))
    stream = world.running(20, 100)
    cancelled = world.submit(38 * 16, 1)
    world.run_until(lambda: world.instances["a"].role.pool.free == 0)
    world.cancel(cancelled)
    world.assert_all_finish_undisturbed(stream)
    assert stream.preemptions == 0


def test_requests_share_a_prompt_while_another_swaps_in(make_world):
    world = make_world("a", policy="round-robin", kv_blocks=80, swap_gb_per_s=0.1, engine=SWAP)
    world.assert_all_finish_undisturbed(first := world.submit(500, 5))
    world.assert_all_finish_undisturbed(world.submit(1200, 5))
    one = world.submit(129, 5)
    other, pool = world.submit(prompt=one.request.prompt), world.instances["a"].role.pool
    returning = world.submit(prompt=[*first.request.prompt, 1])
    world.run_until(lambda: other.output)
    assert (bool(pool.background), other.cached_tokens > 0) == (True, True)
    world.assert_all_finish_undisturbed(one, other, returning)

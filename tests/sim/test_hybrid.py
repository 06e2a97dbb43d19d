"""Sliding windows and recurrent state, in virtual time."""

import random

import pytest

from kvferry.simulator.world import VOCAB_SIZE

KINDS = {
    "window": {"sliding_window": 100, "window_blocks": 5},
    "recurrent": {"state_blocks": 20},
    "both": {"sliding_window": 64, "state_blocks": 3},
}
SWAP = {"preemption_mode": "swap"}


@pytest.fixture(params=KINDS)
def hybrid(request, make_world):
    def make(instances="ab", **settings):
        sizes = {"max_num_batched_tokens": 256} | KINDS[request.param]
        return make_world(instances, **sizes | settings)

    return make


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def cached_tokens(world, prompt, output_tokens=40):
    request = world.submit(prompt=prompt, output_tokens=output_tokens)
    world.assert_all_finish_undisturbed(request)
    return request.cached_tokens


def fill_the_cache(world):
    """From then on, each block that is allocated evicts another."""
    for seed in range(100, 108):
        cached_tokens(world, text(seed, 2000), 1)


@pytest.mark.parametrize("prompt_tokens", [1, 50, *range(1000, 1016, 3)])
def test_a_migration_recomputes_one_token(hybrid, prompt_tokens):
    world = hybrid()
    request = world.running(prompt_tokens)
    assert world.migration_answer(request, to="b") is None
    assert request.attempts[1].computed_tokens == 1
    world.assert_all_finish_undisturbed(request)


def test_the_turn_after_a_migration_reuses_the_prompt(hybrid):
    world, prompt = hybrid(), text(1, 2000)
    request = world.submit(prompt=prompt, output_tokens=300)
    world.run_until(lambda: len(request.output) > 200)
    world.drain(request.current.instance)
    world.assert_all_finish_undisturbed(request)
    assert cached_tokens(world, prompt[:-7] + text(2, 100)) == 1984


def test_only_the_window_moves(make_world):
    world = make_world(**KINDS["window"], max_num_batched_tokens=256)
    request = world.running(4000)
    assert world.migration_answer(request, to="b") is None
    block_bytes = world.node("b").engine.capacity.block_bytes
    assert request.attempts[1].fetched_bytes / block_bytes < 4000 / 16 + 2 * 5 * 100 / 16


def test_a_sequence_holds_only_its_window(make_world):
    world = make_world("a", **KINDS["window"], max_num_batched_tokens=256)
    request = world.running(8000)
    assert world.node("a").role.pool.held <= 8016 / 16 + 5 * 8
    world.assert_all_finish_undisturbed(request)


def test_a_request_that_is_still_prefilling_moves_what_it_has(hybrid):
    world = hybrid()
    request = world.submit(4000)
    world.run_for(0.5)
    world.drain(request.current.instance)
    world.assert_all_finish_undisturbed(request)
    assert request.attempts[1].reused_tokens >= 1024


def test_a_stuck_engine_gives_up_the_state_before_its_step(hybrid):
    world = hybrid()
    request = world.running(700)
    world.node("a").stall()
    assert world.migration_answer(request, to="b") is None
    assert request.attempts[1].computed_tokens == 1
    world.node("a").resume()
    world.assert_all_finish_undisturbed(request)


def test_a_request_survives_a_kill(hybrid):
    world = hybrid()
    request = world.running(700)
    world.node(request.current.instance).kill()
    world.assert_all_finish_undisturbed(request)


def test_a_prefill_instance_hands_the_state_over(hybrid):
    world = hybrid(scheduling={"disaggregate": "static"})
    request = world.submit(1000)
    world.assert_all_finish_undisturbed(request)
    assert [attempt.computed_tokens for attempt in request.attempts] == [1000, 1]


@pytest.mark.parametrize("length", [2000, 2001, 2005])
def test_a_turn_reuses_the_last_prompt_though_its_end_was_rewritten(hybrid, length):
    world = hybrid("a")
    fill_the_cache(world)
    first = text(1, length)
    cached_tokens(world, first, output_tokens=300)
    assert cached_tokens(world, first[:-7] + text(2, 300)) >= length - 32


def test_a_turn_reuses_the_last_answer_too_if_that_was_left_alone(hybrid):
    world = hybrid("a")
    fill_the_cache(world)
    first = world.submit(1000, 200)
    world.assert_all_finish_undisturbed(first)
    assert cached_tokens(world, [*first.request.prompt, *first.output, 1, 2, 3]) == 1184


def test_a_system_prompt_that_two_have_shared_is_whole_for_the_third(hybrid):
    world = hybrid("a")
    fill_the_cache(world)
    system = text(1, 1500)
    hits = [cached_tokens(world, system + text(seed, 600)) for seed in (2, 3, 4)]
    assert hits[0] == 0
    assert 1024 <= hits[1] < hits[2] == 1488


def test_a_long_prompt_evicts_little_more_than_its_own_length(hybrid):
    world = hybrid("a")
    prompt = text(1, 1000)
    cached_tokens(world, prompt)
    cached_tokens(world, text(2, 4000))
    assert cached_tokens(world, prompt) >= 1000 - 32


def test_a_swapped_request_goes_on_without_recomputing(hybrid):
    world = hybrid("a", kv_blocks=260, engine=SWAP | {"swap_blocks": 2000})
    requests = [world.submit(100, 1500) for _ in range(4)]
    engine, computed = world.node("a").engine, []
    compute = engine.compute
    engine.compute = lambda batch: computed.extend(c.end - c.start for c in batch) or compute(batch)
    world.assert_all_finish_undisturbed(*requests)
    assert sum(request.swaps for request in requests) > 0
    assert sum(computed) == 4 * 1599


def test_a_prefix_comes_back_from_host_memory(hybrid):
    world = hybrid("a", kv_blocks=300, engine=SWAP | {"swap_blocks": 4000})
    prompt = text(1, 1000)
    cached_tokens(world, prompt)
    fill_the_cache(world)
    assert cached_tokens(world, prompt[:-5] + text(2, 50)) >= 1000 - 32


def test_the_longest_request_that_is_accepted_fits(hybrid):
    world = hybrid("a", kv_blocks=200)
    longest = world.settings.profile.longest
    assert longest < 200 * 16
    world.assert_all_finish_undisturbed(world.submit(longest - 50, 50))


def test_a_wrong_entry_would_show(hybrid):
    world = hybrid("a")
    request = world.running(200)
    (chunk,) = world.node("a").role.batcher._in_step.values()
    entries, memory = chunk.groups[0], world.node("a").engine.memory
    memory.write(entries[min(entries)][-1], bytes(memory.block_bytes))
    world.run_until(lambda: request.end)
    assert request.output != world.undisturbed(request.request)

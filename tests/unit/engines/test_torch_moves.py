"""Whatever befalls a request to a hybrid model, its output is transformers' own."""

from functools import partial

import pytest

from tests.harness.torch_world import TorchWorld
from tests.models import HYBRID, assert_greedy, generate, save_tiny

BLOCK_SIZE = 4


@pytest.fixture(scope="module", params=HYBRID)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny(folder, request.param)


@pytest.fixture
def make_world(model):
    return partial(TorchWorld, model[0], block_size=BLOCK_SIZE, max_num_batched_tokens=32)


@pytest.fixture
def finish(model):
    def finish(world, *states):
        world.finish(*states)
        for state in states:
            assert len(state.output) == state.request.sampling.max_tokens
            assert_greedy(state.output, state.request.prompt, model[1])
            assert len(set(state.output)) > 5

    return finish


def test_after_migrations_that_recompute_next_to_nothing(make_world, finish, model):
    world = make_world()
    state = world.running(output_tokens=40)
    for _ in range(3):
        assert world.move(state).computed_tokens <= 2 * BLOCK_SIZE
    finish(world, state)
    assert state.output == generate(model[1], state.request.prompt, 40, eos_token_id=None)


def test_after_a_kill(make_world, finish):
    world = make_world()
    state = world.running()
    world.node(state.current.instance).kill()
    finish(world, state)
    assert [attempt.reason for attempt in state.attempts] == ["dispatch", "crash"]


def test_after_a_swap(make_world, finish):
    world = make_world("a", kv_blocks=72, preemption_mode="swap", max_num_batched_tokens=8)
    states = [world.submit(20, 70) for _ in range(4)]
    finish(world, *states)
    assert any(state.swaps for state in states)
    assert all(len(state.attempts) == 1 for state in states)


def test_from_the_store(make_world, finish):
    store = {}
    first = make_world("a", store)
    first.finish(before := first.submit(101, 2))
    second = make_world("b", store)
    finish(second, state := second.submit(prompt=before.request.prompt))
    assert state.attempts[0].computed_tokens <= 2 * BLOCK_SIZE


def test_from_a_prefix_that_another_request_left(make_world, finish):
    world = make_world("a")
    world.finish(before := world.submit(101, 2))
    prompt = before.request.prompt
    longer, forked = world.submit(prompt=[*prompt, 5, 6, 7]), world.submit(prompt=[*prompt[:50], 5])
    finish(world, longer, forked)
    assert longer.attempts[0].computed_tokens <= 2 * BLOCK_SIZE


def test_with_lookahead(make_world, finish):
    world = make_world("a", lookahead_tokens=4)
    finish(world, world.submit(prompt=list(range(3, 200))))

"""The instance's decisions, as transcripts of messages."""

import pytest

from kvferry.engines.step_engine import StepOutput
from kvferry.instance.actions import STORE, AbortFetch, Fetch, Step
from kvferry.instance.step_core import StepCore
from kvferry.instance.store_policy import StorePolicy
from kvferry.protocol.actions import Send
from kvferry.protocol.messages import (
    Load,
    Preempted,
    Prefetch,
    Prefetched,
    Refused,
    Release,
    Run,
    Stop,
    Stopped,
)
from kvferry.protocol.types import Capacity, Context, SamplingParams

ONE = StepOutput([1])


@pytest.fixture
def instance():
    return StepCore(Capacity(4, block_size=4, block_bytes=1, max_sequences=3, max_step_tokens=8))


def context(attempt, tokens, source=None):
    return Context(f"r{attempt}", attempt, b"root", [attempt] * tokens, 0, source)


def run(attempt, tokens, **fields):
    return Run(context(attempt, tokens), tokens, SamplingParams(max_tokens=99), 0, **fields)


def told(actions):
    return [action.message for action in actions if isinstance(action, Send) and action.to == "g"]


def step(actions):
    (batch,) = [action.batch for action in actions if isinstance(action, Step)]
    return [(chunk.tokens[0], chunk.start, chunk.end) for chunk in batch]


def test_decodes_go_first_and_a_prompt_gets_the_rest_of_the_budget(instance):
    instance.handle("g", run(1, 2), 0)
    instance.handle("g", run(2, 10), 0)
    assert step(instance.stepped([ONE], 1)) == [(1, 2, 3), (2, 0, 7)]
    assert step(instance.stepped([ONE, StepOutput([])], 2)) == [(1, 3, 4), (2, 7, 10)]


def test_the_instance_has_the_last_word_on_room_and_tells_the_scheduler(instance):
    instance.handle("g", Prefetch(context(1, 12), 10), 0)
    actions = instance.handle("g", Prefetch(context(2, 8), 10), 0)
    assert told(actions) == [Refused("r2", 2)]
    assert isinstance(load := actions[0].message, Load)
    assert (load.blocks_held, load.seen_attempts) == (3, [2])


def test_a_lease_that_nobody_ends_expires(instance):
    assert told(instance.handle("g", Prefetch(context(1, 12), 10), 0)) == [
        Prefetched("r1", 1, 0, False)
    ]
    assert told(instance.tick(9.9)) == []
    assert told(instance.tick(10)) == [Refused("r1", 1)]
    assert instance.pool.held == 0


def test_stop_is_answered_in_the_middle_of_a_step_whose_token_is_then_dropped(instance):
    instance.handle("g", run(1, 2), 0)
    assert told(instance.handle("g", Stop(1, 10), 0)) == [Stopped("r1", 1)]
    assert told(instance.stepped([ONE], 1)) == []


def test_leased_blocks_are_taken_back_before_anyone_is_preempted(instance):
    instance.handle("g", run(1, 4), 0)
    instance.handle("g", Prefetch(context(2, 12), 10), 0)
    actions = instance.stepped([ONE], 1)
    assert told(actions)[1:] == [Refused("r2", 2)]
    assert step(actions) == [(1, 4, 5)]


def test_blocks_that_a_fetch_may_still_write_go_to_nobody_until_it_is_over(instance):
    (fetch,) = instance.handle("g", Prefetch(context(1, 13, source="a"), 10), 0)[1:]
    assert isinstance(fetch, Fetch)
    assert AbortFetch(1) in instance.handle("g", Release(1), 0)
    assert instance.pool.held == len(fetch.blocks) == 3
    instance.fetched(1, count=3, failed=False, now=1)
    assert (instance.pool.held, instance.pool.cached) == (0, 0)


def test_blocks_that_arrive_after_their_lease_expired_are_neither_kept_nor_reported(instance):
    instance.handle("g", Prefetch(context(1, 13, source="a"), 10), 0)
    actions = instance.tick(10)
    assert (told(actions), AbortFetch(1) in actions) == ([Refused("r1", 1)], True)
    assert told(instance.handle("g", run(2, 8), 10)) == [Refused("r2", 2)], "a write may yet land"
    assert told(instance.fetched(1, count=3, failed=False, now=11)) == []
    assert (instance.pool.held, instance.pool.cached) == (0, 0)


def test_when_all_is_cancelled_at_once_the_load_falls_without_another_step(instance):
    def last_load(actions):
        return [a.message for a in actions if isinstance(a, Send) and a.to != "g"][-1]

    for attempt in (1, 2, 3):
        instance.handle("g", run(attempt, 1), 0)
    load = last_load([a for n in (1, 2, 3) for a in instance.handle("g", Release(n), 0)])
    assert (load.residents, load.blocks_held) == ([], 1), "the step in flight writes to one"
    actions = instance.stepped([ONE], 1)
    assert last_load(actions).blocks_held == 0
    assert not any(isinstance(action, Step) for action in actions)


def test_engines_that_lay_kv_out_differently_ask_the_store_for_different_keys():
    def hashes(layout):
        instance = StepCore(capacity := Capacity(4, 4, 1, 3, 8, layout=layout))
        instance.store_policy = StorePolicy("i", capacity, instance.meter, print)
        (fetch,) = [a for a in instance.handle("g", run(1, 9), 0) if isinstance(a, Fetch)]
        assert (fetch.source, len(fetch.hashes)) == (STORE, 2)
        return set(fetch.hashes)

    assert hashes("heads first") == hashes("heads first")
    assert hashes("heads first").isdisjoint(hashes("tokens first"))


def test_an_attempt_that_stays_waits_for_room_and_is_preempted_in_place(instance):
    instance.handle("g", run(1, 8, stays=True), 0)
    instance.handle("g", run(2, 8, stays=True), 1)
    assert told(instance.handle("g", run(3, 1, stays=True), 2)) == []
    assert Preempted("r2", 2, stays=True) in told(instance.stepped([ONE], 3))
    assert [s.phase for s in instance.sequences.values()] == ["running", "preempted", "waiting"]


def test_a_fetch_into_room_that_was_lost_meanwhile_counts_for_nothing():
    instance = StepCore(Capacity(8, 4, 1, 9, 99))
    instance.handle("g", Prefetch(context(1, 9, source="a"), 10), 0)
    instance.handle("g", Release(1), 0)
    instance.handle("g", Run(context(1, 9, source="a"), 9, SamplingParams(max_tokens=9), 0), 0)
    again = [a for a in instance.fetched(1, 2, False, 0) if isinstance(a, Fetch)]
    assert [len(fetch.hashes) for fetch in again] == [2]
    assert instance.sequences[1].table.computed == 0

"""The decisions of an instance whose engine batches by itself."""

import pytest
from msgspec.structs import replace

from kvferry.engines.stream_engine import EngineStats, JobFailed, JobStarted, Preloaded, Produced
from kvferry.instance.actions import AbortFetch, Preload, SealTail
from kvferry.instance.batching.job_queue import AbortJob, StartJob
from kvferry.instance.stream_core import StreamCore
from kvferry.protocol.actions import Send
from kvferry.protocol.messages import (
    ExportPrefix,
    ImportPrefix,
    Load,
    Output,
    Preempted,
    Prefetch,
    Prefetched,
    PrefixExported,
    Release,
    Started,
    Stop,
    Stopped,
)
from kvferry.protocol.types import Capacity, Delta, LoraAdapter
from tests.unit.test_instance_core import context, run, told

CAPACITY = Capacity(8, block_size=4, block_bytes=10, max_sequences=3, max_step_tokens=8)


@pytest.fixture
def instance():
    return StreamCore(CAPACITY)


def only(kind, actions):
    (found,) = [
        a for a in (a.message if isinstance(a, Send) else a for a in actions) if type(a) is kind
    ]
    return found


def begin(instance, message):
    job = only(StartJob, instance.handle("g", message, 0)).job
    instance.on_job_events([(job, JobStarted())], 0)
    return job


def test_tokens_past_a_stop_token_are_dropped_though_the_engine_goes_on(instance):
    message = run(1, 3)
    job = begin(instance, replace(message, sampling=replace(message.sampling, stop_token_ids={7})))
    actions = instance.on_job_events([(job, Produced([5, 7, 9])), (job, Produced([4]))], 0)
    assert told(actions) == [Output([Delta("r1", 1, 0, [5, 7], "stop")])]
    assert AbortJob(job) in actions
    assert instance.pool.held == 0


def test_a_stop_needs_no_word_from_the_engine_and_later_tokens_are_echoes(instance):
    job = begin(instance, run(1, 3))
    actions = instance.handle("g", Stop(1, 9), 0)
    assert told(actions) == [Stopped("r1", 1)]
    assert actions.index(SealTail(job, 2)) < actions.index(AbortJob(job))
    assert told(instance.on_job_events([(job, Produced([5]))], 0)) == []


def test_a_burst_that_outgrows_the_pool_preempts_the_youngest(instance):
    old, young = begin(instance, replace(run(1, 12), age_s=5)), begin(instance, run(2, 12))
    actions = instance.on_job_events([(old, Produced([5] * 13))], 0)
    assert told(actions) == [Output([Delta("r1", 1, 0, [5] * 13, None)]), Preempted("r2", 2)]
    assert AbortJob(young) in actions
    assert instance.pool.held == 7


def test_a_request_that_stays_begins_again_from_its_tokens_once_there_is_room(instance):
    old = begin(instance, replace(run(1, 16), age_s=5))
    young = begin(instance, run(2, 14, stays=True))
    instance.on_job_events([(young, Produced([6])), (old, Produced([5]))], 0)
    again = only(StartJob, instance.handle("g", Release(1), 0)).job
    assert (again.tokens, again.prompt_tokens) == ([2] * 14 + [6], 14)


def test_a_preload_reports_what_the_engine_really_has(instance):
    preload = only(Preload, instance.handle("g", Prefetch(context(1, 19, "a"), 9), 0))
    assert len(preload.prefix.tokens) == 17
    actions = instance.preloaded(1, Preloaded(tokens=12, copied_blocks=2), False, 0)
    assert told(actions) == [Prefetched("r1", 1, 12, failed=False)]
    actions = instance.handle("g", replace(run(1, 19), context=context(1, 19, "a")), 0)
    rest = only(Preload, actions).prefix
    assert (len(rest.tokens), rest.cached_tokens, rest.runs_next) == (19, 12, True)
    job = only(StartJob, instance.preloaded(1, Preloaded(18, 2), False, 0)).job
    started = Started("r1", 1, 18, 40, tiers={"peer": 14, "device": 4})
    assert told(instance.on_job_events([(job, JobStarted(18))], 0)) == [started]


def test_a_released_preload_is_aborted_and_holds_nothing_afterwards(instance):
    instance.handle("g", Prefetch(context(1, 19, "a"), 9), 0)
    assert AbortFetch(1) in instance.handle("g", Release(1), 0)
    instance.preloaded(1, Preloaded(0, 0), True, 0)
    assert instance.pool.held == 0


def test_an_engine_whose_blocks_cant_move_is_warm_at_once():
    instance = StreamCore(replace(CAPACITY, abilities=frozenset()))
    assert told(instance.handle("g", Prefetch(context(1, 19, "a"), 9), 0)) == [
        Prefetched("r1", 1, 0, False)
    ]


def test_only_breaks_with_no_token_between_them_add_up(instance):
    job = begin(instance, run(1, 3))
    for news in [[Produced([5])]] * 6 + [[]] * 3:
        actions = instance.on_job_events(
            [(job, item) for item in (*news, JobFailed("lost", False))], 0
        )
        job = only(StartJob, actions).job
    (failed,) = told(instance.on_job_events([(job, JobFailed("lost", False))], 0))
    assert failed.failure.message == "lost (tried 5 times)"
    assert instance.pool.held == 0


def test_strangers_count_as_load_but_a_stale_gauge_of_our_own_work_doesnt(instance):
    begin(instance, run(1, 16))
    load = only(Load, instance.on_stats(EngineStats(usage=0.75, requests=3), 0))
    assert (load.blocks_held, load.external_requests) == (6, 2)
    instance.on_stats(ours := EngineStats(usage=0.5, requests=1), 0)
    load = only(Load, instance.handle("g", Release(1), 0))
    assert (load.blocks_held, load.external_requests) == (0, 0)
    assert instance.on_stats(ours, 0) == instance.on_stats(ours, 0) == []


def test_other_clients_never_take_the_last_slot_or_block(instance):
    load = only(Load, instance.on_stats(EngineStats(usage=1.0, requests=300), 0))
    assert (load.blocks_held, load.external_requests) == (6, 2)


def test_a_request_ends_at_the_limit_of_an_engine_that_takes_less_than_it_was_promised():
    job = begin(StreamCore(replace(CAPACITY, max_length=10)), run(1, 7))
    assert job.sampling.max_tokens == 3


def test_waits_for_tokens_count_as_steps_unless_a_prompt_is_computed_meanwhile(instance):
    first = begin(instance, run(1, 3))
    for now in (0.25, 0.375, 0.5):
        instance.on_job_events([(first, Produced([5]))], now)
    actions = instance.handle("g", run(2, 3), 1)
    prompt, decode = only(Load, actions).steps
    assert (prompt.has_prefill, prompt.step_s) == (True, 0.25)
    assert (decode.has_prefill, decode.steps, decode.step_s) == (False, 2, 0.125)
    instance.on_job_events([(only(StartJob, actions).job, JobStarted())], 1)
    instance.on_job_events([(first, Produced([5]))], 1.5)
    assert only(Load, instance.tick(4)).steps == []


def test_an_embedding_ends_its_request_and_leaves_nothing_in_the_cache(instance):
    job = only(StartJob, instance.handle("g", replace(run(1, 14), keeps_prefix=True), 0)).job
    assert only(Started, instance.on_job_events([(job, JobStarted())], 0)).reused_tokens == 0
    actions = instance.on_job_events([(job, Produced([], "stop", embedding=b"1234"))], 0)
    assert told(actions) == [Output([Delta("r1", 1, 0, [], "stop", embedding=b"1234")])]
    load = only(Load, actions)
    assert (load.blocks_held, load.blocks_cached) == (0, 0)
    assert load.prefix_checkpoints == load.idle_prefixes == {}


def test_an_adapter_reaches_the_engine_with_a_job_and_with_a_moved_prefix(instance):
    adapter, message = LoraAdapter("sql", "m", "/sql", "digest"), run(1, 14)
    own = replace(message.context, adapter=adapter)
    job = begin(instance, replace(message, context=own, keeps_prefix=True))
    assert job.adapter == adapter
    (name,) = only(Load, instance.on_job_events([(job, Produced([5], "stop"))], 0)).idle_prefixes
    prefix = only(PrefixExported, instance.handle("s", ExportPrefix(2, name), 0)).prefix
    actions = StreamCore(CAPACITY).handle("s", ImportPrefix(2, prefix, "peer"), 0)
    assert only(Preload, actions).prefix.adapter == adapter
    stats = EngineStats(adapters=frozenset({"digest"}))
    assert only(Load, instance.on_stats(stats, 0)).adapters == {"digest"}

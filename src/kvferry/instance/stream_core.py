"""The core for an engine that batches by itself, and keeps its own blocks."""

from collections import Counter

from msgspec.structs import replace

from kvferry.engines.stream_engine import (
    DIRECT_BACKEND,
    SHORT_BLOCKS,
    Computed,
    EngineStats,
    Job,
    JobEvent,
    JobFailed,
    JobStarted,
    Prefix,
    Preloaded,
    Produced,
    Reused,
)
from kvferry.instance.actions import STORE, Preload, SealTail
from kvferry.instance.batching.job_queue import JobQueue
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Wanted
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.instance.core import InstanceCore
from kvferry.instance.fetch_accounting import started_message
from kvferry.protocol.actions import Action
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import Run
from kvferry.protocol.types import Capacity, Delta

_TRIES = 5
"""A job that breaks this often in a row, with no token between, fails its request."""
_EXTERNAL_SHARE = 0.8


class StreamCore(InstanceCore):
    def __init__(self, capacity: Capacity) -> None:
        pool = DevicePool(capacity.blocks, capacity.block_size)
        self.jobs = JobQueue(pool, capacity, lambda action: self._actions.append(action))
        super().__init__(capacity, pool, self.jobs)
        self._breaks = Counter[int]()
        self._stats = EngineStats()
        self._peak = (0, 0)
        """The most blocks and requests of our own since the engine's last stats."""
        self._has_grown = False

    def tick(self, now: float) -> list[Action]:
        if self._has_grown:
            self._has_grown = False
            self.reporter.report_soon()
        return super().tick(now)

    def note_backend(self, attempt: int, backend: str | None) -> None:
        """After a direct copy, the short tail still comes through host memory."""
        if (sequence := self.sequences.get(attempt)) and sequence.backend != DIRECT_BACKEND:
            sequence.backend = backend

    def on_job_events(self, events: list[tuple[Job, JobEvent]], now: float) -> list[Action]:
        deltas: list[tuple[Sequence, Delta]] = []
        self._now = now
        for job, item in events:
            if isinstance(item, JobFailed) or not (sequence := self.jobs.sequence_of.get(job)):
                continue
            if not sequence.started:
                self._start(sequence, item.reused_tokens if isinstance(item, JobStarted) else 0)
            if isinstance(item, Reused) and not job.is_repeat:
                reused_tokens = min(item.tokens, len(job.tokens) - 1)
                self._send(sequence, started_message(sequence, reused_tokens, now))
            if isinstance(item, Computed):
                self._note_prefill(sequence, item.tokens)
            if isinstance(item, Produced) and (item.tokens or item.finish):
                deltas.append((sequence, delta := self.jobs.take(sequence, item, now)))
                if delta.finish:
                    self.jobs.remove(sequence)
                self._breaks.pop(sequence.attempt, None)
                self._has_grown = True
        self._deliver(deltas, now)
        for job, item in events:
            if isinstance(item, JobFailed) and (sequence := self.jobs.sequence_of.get(job)):
                self._on_broke(sequence, item)
        return self._advance_and_flush(now)

    def preloaded(self, attempt: int, result: Preloaded, failed: bool, now: float) -> list[Action]:
        return self._end_fetch(attempt, result.tokens, result.copied_blocks, failed, now)

    def on_stats(self, stats: EngineStats, now: float) -> list[Action]:
        """What the engine has beyond our own count belongs to its other clients."""
        (blocks, requests), self._peak = self._peak, (0, 0)
        self.reporter.note_adapters(stats.adapters)
        # Some servers refresh their figures rarely. Our count is only of use beside a fresh one.
        if stats != self._stats:
            self._stats = stats
            # They never take all of it: a busy server would serve us in our turn.
            total, slots = self.capacity.blocks, self.capacity.max_sequences
            their_blocks = min(round(stats.usage * total) - blocks, int(_EXTERNAL_SHARE * total))
            their_requests = min(stats.requests - requests, slots - 1)
            self.reporter.note_external_load(max(0, their_blocks), max(0, their_requests))
        return self._advance_and_flush(now)

    def _run(self, gateway: str, run: Run, now: float) -> None:
        # It may have been accepted while every engine took longer ones.
        most = min(run.sampling.max_tokens, self.capacity.longest - run.prompt_tokens)
        super()._run(gateway, replace(run, sampling=replace(run.sampling, max_tokens=most)), now)

    def _on_broke(self, sequence: Sequence, broke: JobFailed) -> None:
        self._breaks[sequence.attempt] += 1
        if broke.hopeless:
            self._fail(sequence, Failure("engine_refused", broke.why))
        elif self._breaks[sequence.attempt] >= _TRIES:
            self._fail(sequence, Failure("engine_failed", f"{broke.why} (tried {_TRIES} times)"))
        else:
            self.jobs.begin(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self._breaks.pop(sequence.attempt, None)
        super()._drop(sequence)

    def _stop(self, sequence: Sequence, deadline: float) -> None:
        if self.capacity.moves_blocks:
            jobs = (job for job, owner in self.jobs.sequence_of.items() if owner is sequence)
            self._actions += [SealTail(job, len(sequence.table.tokens) - 1) for job in jobs]
        super()._stop(sequence, deadline)

    def _wanted(self, sequence: Sequence, source: str) -> list[Wanted]:
        table = sequence.table
        is_short = len(table.tokens) - table.computed <= SHORT_BLOCKS * self.capacity.block_size
        if not self.capacity.moves_blocks or (is_short and source == STORE):
            return []
        return table.wanted(tail=self._runs_next(sequence, source))

    def _fetch_action(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> Action:
        table = sequence.table
        tokens = table.tokens[: wanted[-1].computed + 1]
        runs_next = self._runs_next(sequence, source)
        prefix = Prefix(table.root, tokens, table.computed, runs_next, sequence.adapter)
        return Preload(sequence.attempt, source, prefix)

    def _runs_next(self, sequence: Sequence, source: str) -> bool:
        """The store has only full blocks."""
        return source != STORE and sequence not in self._leases

    def _advance(self) -> None:
        self._preempt()
        self.jobs.admit_waiting()
        blocks, requests = self._peak
        self._peak = max(blocks, self.pool.held), max(requests, len(self.jobs.running))

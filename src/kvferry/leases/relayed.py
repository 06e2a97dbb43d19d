"""Residents of an engine that batches by itself, and keeps its own blocks."""

from collections import Counter

from msgspec.structs import replace

from kvferry.batcher.relay import Relay
from kvferry.batcher.sequence import Sequence
from kvferry.blocks.device import DevicePool
from kvferry.blocks.table import Wanted
from kvferry.leases.actions import Preload
from kvferry.leases.fetches import account_of
from kvferry.leases.residents import Residents
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import Run
from kvferry.protocol.roles import Action
from kvferry.protocol.streams import (
    Began,
    Broke,
    Computed,
    Gauge,
    Job,
    News,
    Preloaded,
    Produced,
    Reused,
)
from kvferry.protocol.terms import Capacity, Delta

_TRIES = 5
"""A job that breaks this often in a row, with no token between, fails its request."""
_STRANGERS_SHARE = 0.8
_COMPUTED_BLOCKS = 2
"""A preload takes the engine a step, so `Run` leaves it to compute a tail this short."""


class Relayed(Residents):
    def __init__(self, capacity: Capacity) -> None:
        pool = DevicePool(capacity.blocks, capacity.block_size)
        self.relay = Relay(pool, capacity, lambda action: self._actions.append(action))
        super().__init__(capacity, pool, self.relay)
        self._breaks = Counter[int]()
        self._gauge = Gauge()
        self._peak = (0, 0)
        """The most blocks and requests of our own since the last gauge."""
        self._has_grown = False

    def tick(self, now: float) -> list[Action]:
        if self._has_grown:
            self._has_grown = False
            self.reporter.hurry()
        return super().tick(now)

    def heard(self, news: list[tuple[Job, News]], now: float) -> list[Action]:
        deltas: list[tuple[Sequence, Delta]] = []
        self._now = now
        for job, item in news:
            if isinstance(item, Broke) or not (sequence := self.relay.sequence_of.get(job)):
                continue
            if not sequence.started:
                self._start(sequence, item.reused_tokens if isinstance(item, Began) else 0)
            if isinstance(item, Reused) and not job.is_repeat:
                reused_tokens = min(item.tokens, len(job.tokens) - 1)
                self._tell(sequence, account_of(sequence, reused_tokens, now))
            if isinstance(item, Computed):
                self._note_prefill(sequence, item.tokens)
            if isinstance(item, Produced) and (item.tokens or item.finish):
                deltas.append((sequence, delta := self.relay.take(sequence, item, now)))
                if delta.finish:
                    self.relay.remove(sequence)
                self._breaks.pop(sequence.attempt, None)
                self._has_grown = True
        self._deliver(deltas, now)
        for job, item in news:
            if isinstance(item, Broke) and (sequence := self.relay.sequence_of.get(job)):
                self._on_broke(sequence, item)
        return self._proceed(now)

    def preloaded(self, attempt: int, result: Preloaded, failed: bool, now: float) -> list[Action]:
        return self._end_fetch(attempt, result.tokens, result.copied_blocks, failed, now)

    def gauged(self, gauge: Gauge, now: float) -> list[Action]:
        """What the engine has beyond our own count belongs to strangers."""
        (blocks, requests), self._peak = self._peak, (0, 0)
        # Some servers refresh their figures rarely. Our count is only of use beside a fresh one.
        if gauge != self._gauge:
            self._gauge = gauge
            # They never take all of it: a busy server would serve us in our turn.
            total, seats = self.capacity.blocks, self.capacity.max_sequences
            their_blocks = min(round(gauge.usage * total) - blocks, int(_STRANGERS_SHARE * total))
            their_requests = min(gauge.requests - requests, seats - 1)
            self.reporter.note_strangers(max(0, their_blocks), max(0, their_requests))
        return self._proceed(now)

    def _run(self, gateway: str, run: Run, now: float) -> None:
        # It may have been accepted while every engine took longer ones.
        most = min(run.sampling.max_tokens, self.capacity.longest - run.prompt_tokens)
        super()._run(gateway, replace(run, sampling=replace(run.sampling, max_tokens=most)), now)

    def _on_broke(self, sequence: Sequence, broke: Broke) -> None:
        self._breaks[sequence.attempt] += 1
        if broke.hopeless:
            self._fail(sequence, Failure("engine_refused", broke.why))
        elif self._breaks[sequence.attempt] >= _TRIES:
            self._fail(sequence, Failure("engine_failed", f"{broke.why} (tried {_TRIES} times)"))
        else:
            self.relay.begin(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self._breaks.pop(sequence.attempt, None)
        super()._drop(sequence)

    def _wanted(self, sequence: Sequence) -> list[Wanted]:
        table = sequence.table
        is_short = len(table.tokens) - table.computed <= _COMPUTED_BLOCKS * self.capacity.block_size
        if not self.capacity.moves_blocks or (is_short and sequence not in self._leases):
            return []
        return table.wanted(tail=False)

    def _ask(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> Action:
        table = sequence.table
        tokens = table.tokens[: wanted[-1].computed + 1]
        return Preload(sequence.attempt, source, table.root, tokens, [w.key for w in wanted])

    def _advance(self) -> None:
        self._make_room()
        self.relay.give_room()
        blocks, requests = self._peak
        self._peak = max(blocks, self.pool.held), max(requests, len(self.relay.running))

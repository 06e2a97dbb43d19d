"""The instance's role: all attempts that live on it.

It warms, runs, stops and releases them as gateways say, and has the last word on room. It doesn't
know what a migration is.
"""

from dataclasses import dataclass

from kvferry.batcher.batcher import Batcher
from kvferry.batcher.sequence import Sequence
from kvferry.blocks.pool import BlockPool
from kvferry.blocks.table import BlockTable
from kvferry.leases.actions import AbortFetch, Fetch, Step
from kvferry.leases.leases import Leases
from kvferry.leases.reporter import LoadReporter
from kvferry.protocol.messages import (
    SCHEDULER,
    Capacity,
    Closed,
    Context,
    Delta,
    Hello,
    Message,
    Output,
    Phase,
    Preempted,
    Refused,
    Release,
    Run,
    Started,
    Stop,
    Stopped,
    Warm,
    Warmed,
)
from kvferry.protocol.roles import Action, Send


@dataclass(frozen=True)
class _Fetching:
    blocks: tuple[int, ...]
    computed_after: tuple[int, ...]


class Residents:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.pool = BlockPool(capacity.blocks, capacity.block_size)
        self.batcher = Batcher(self.pool, capacity)
        self.sequences: dict[int, Sequence] = {}
        self._leases = Leases()
        self._fetches: dict[int, _Fetching] = {}
        self.reporter = LoadReporter(self.pool)
        self._actions: list[Action] = []

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Warm():
                self._warm(sender, message, now)
            case Run():
                self._run(sender, message, now)
            case Stop(attempt, lease_s) if attempt in self.sequences:
                self._stop(self.sequences[attempt], now + lease_s)
            case Release(attempt) if attempt in self.sequences:
                self._drop(self.sequences[attempt])
            case Hello() if sender == SCHEDULER:
                self.reporter.start_over()
            case Closed():
                for sequence in [s for s in self.sequences.values() if s.gateway == sender]:
                    self._drop(sequence)
        return self._proceed(now)

    def tick(self, now: float) -> list[Action]:
        for sequence in self._leases.expired(now):
            self._refuse(sequence)
        return self._proceed(now)

    def stepped(self, sampled: list[list[int]], now: float) -> list[Action]:
        self.reporter.count_steps(max(map(len, sampled)) or 1)
        if self.batcher.is_prefilling:
            self.reporter.hurry()
        deltas: dict[str, list[Delta]] = {}
        for sequence, delta in self.batcher.complete(sampled):
            deltas.setdefault(sequence.gateway, []).append(delta)
            if delta.finish:
                self._drop(sequence)
        self._actions += [Send(gateway, Output(share)) for gateway, share in deltas.items()]
        return self._proceed(now)

    def fetched(self, attempt: int, count: int, failed: bool, now: float) -> list[Action]:
        """A fetch is over, and the first `count` of its blocks have arrived."""
        fetch = self._fetches.pop(attempt)
        sequence = self.sequences.get(attempt)
        if sequence and sequence.phase is Phase.ARRIVING:
            if count:
                table = sequence.table
                table.advance(max(table.computed, fetch.computed_after[count - 1]))
                sequence.fetched_bytes += count * self._capacity.block_bytes
            self._arrived(sequence, failed)
        self.pool.unpin(fetch.blocks)
        return self._proceed(now)

    def _warm(self, gateway: str, warm: Warm, now: float) -> None:
        sequence = self._sequence_for(gateway, warm.context)
        if self._reserve(sequence):
            self._leases.grant(sequence, now + warm.lease_s)
            self._fetch(sequence, warm.context.source)
        else:
            self._refuse(sequence)

    def _run(self, gateway: str, run: Run, now: float) -> None:
        sequence = self._sequence_for(gateway, run.context)
        sequence.prepare(run, now)
        self._leases.end(sequence)
        would_jump_the_queue = run.stays and self.batcher.waiting and not sequence.table.blocks
        if not would_jump_the_queue and self._reserve(sequence):
            self._fetch(sequence, run.context.source)
        elif run.stays:
            self.batcher.add(sequence)
        else:
            self._refuse(sequence)

    def _stop(self, sequence: Sequence, deadline: float) -> None:
        self.batcher.remove(sequence)
        sequence.phase = Phase.STOPPED
        sequence.table.seal_tail()
        self._leases.grant(sequence, deadline)
        self._tell(sequence, Stopped(sequence.request, sequence.attempt))

    def _sequence_for(self, gateway: str, context: Context) -> Sequence:
        self.reporter.count(context.attempt)
        if sequence := self.sequences.get(context.attempt):
            tokens = sequence.table.tokens
            tokens += context.tokens[len(tokens) :]
            return sequence
        table = BlockTable(self.pool, context.root, context.tokens)
        sequence = Sequence(context.request, context.attempt, gateway, context.priority, table)
        self.sequences[context.attempt] = sequence
        return sequence

    def _reserve(self, sequence: Sequence) -> bool:
        if not sequence.table.blocks:
            seated = sum(s.phase in _SEATED for s in self.sequences.values())
            if seated > self._capacity.max_sequences:
                return False
        return sequence.table.reserve()

    def _fetch(self, sequence: Sequence, source: str | None) -> None:
        if sequence.attempt in self._fetches:
            return  # The gateway ran out of patience. What that fetch doesn't bring is recomputed.
        # Only a stopped source has keyed its last, partly filled block.
        wanted = sequence.table.wanted(tail=sequence not in self._leases) if source else []
        if not source or not wanted:
            self._arrived(sequence, failed=False)
            return
        keys, blocks, computed_after = zip(*wanted, strict=True)
        self.pool.pin(blocks)
        self._fetches[sequence.attempt] = _Fetching(blocks, computed_after)
        self._actions.append(Fetch(sequence.attempt, source, list(keys), list(blocks)))

    def _arrived(self, sequence: Sequence, failed: bool) -> None:
        if sequence in self._leases:
            tokens = sequence.table.computed
            self._tell(sequence, Warmed(sequence.request, sequence.attempt, tokens, failed))
        else:
            self.batcher.add(sequence)
            self.reporter.hurry()

    def _refuse(self, sequence: Sequence) -> None:
        self._tell(sequence, Refused(sequence.request, sequence.attempt))
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt]
        self.batcher.remove(sequence)
        self._leases.end(sequence)
        sequence.phase = Phase.STOPPED
        sequence.table.release()
        if sequence.attempt in self._fetches:
            self._actions.append(AbortFetch(sequence.attempt))
        self.reporter.hurry()

    def _tell(self, sequence: Sequence, message: Message) -> None:
        self._actions.append(Send(sequence.gateway, message))
        self.reporter.hurry()

    def _proceed(self, now: float) -> list[Action]:
        if not self.batcher.is_stepping:
            self._make_room()
            self._begin_step()
        actions, self._actions = self._actions, []
        # The load goes first, so that whoever sees a request end also sees its blocks free.
        return self.reporter.report(self.sequences.values(), now) + actions

    def _make_room(self) -> None:
        """Take leased blocks back, and preempt only if that isn't enough."""
        while self.batcher.shortfall > 0 and (leased := self._leases.cheapest()):
            self._refuse(leased)
        if not self._fetches.keys() <= self.sequences.keys():
            return  # An aborted fetch is about to give blocks back. Who needs one skips a step.
        for victim in self.batcher.make_room():
            self._tell(victim, Preempted(victim.request, victim.attempt))
            if not victim.stays:
                self._drop(victim)

    def _begin_step(self) -> None:
        step = self.batcher.schedule()
        for sequence, chunk in step.items():
            if not sequence.started:
                sequence.started = True
                fetched = sequence.fetched_bytes
                self._tell(
                    sequence, Started(sequence.request, sequence.attempt, chunk.start, fetched)
                )
        if step:
            self._actions.append(Step(list(step.values())))


_SEATED = (Phase.ARRIVING, Phase.RUNNING)

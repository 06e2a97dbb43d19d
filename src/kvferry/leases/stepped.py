"""Residents of an engine that computes the batches that it is given, in blocks that we assign."""

from kvferry.batcher.batcher import Batcher
from kvferry.batcher.sequence import Sequence
from kvferry.blocks.pool import BlockPool
from kvferry.blocks.table import Wanted
from kvferry.leases.actions import Fetch, Step
from kvferry.leases.residents import Residents
from kvferry.protocol.messages import Capacity
from kvferry.protocol.roles import Action


class Stepped(Residents):
    def __init__(self, capacity: Capacity) -> None:
        pool = BlockPool(capacity.blocks, capacity.block_size)
        self.batcher = Batcher(pool, capacity)
        super().__init__(capacity, pool, self.batcher)

    def stepped(self, sampled: list[list[int]], now: float) -> list[Action]:
        self.reporter.count_steps(max(map(len, sampled)) or 1)
        if self.batcher.is_prefilling:
            self.reporter.hurry()
        self._deliver(self.batcher.complete(sampled))
        return self._proceed(now)

    def fetched(self, attempt: int, count: int, failed: bool, now: float) -> list[Action]:
        """A fetch is over, and the first `count` of its blocks have arrived."""
        computed = self._fetches[attempt][count - 1].computed if count else 0
        return self._end_fetch(attempt, computed, count, failed, now)

    def _wanted(self, sequence: Sequence) -> list[Wanted]:
        # Only a stopped source has keyed its last, partly filled block.
        return sequence.table.wanted(tail=sequence not in self._leases)

    def _ask(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> Action:
        return Fetch(sequence.attempt, source, [w.key for w in wanted], [w.block for w in wanted])

    def _advance(self) -> None:
        if self.batcher.is_stepping:
            return
        self._make_room()
        step = self.batcher.schedule()
        for sequence, chunk in step.items():
            if not sequence.started:
                self._start(sequence, chunk.start)
        if step:
            self._actions.append(Step(list(step.values())))

"""An instance's running and waiting sequences: admission and preemption."""

from bisect import insort
from collections.abc import Callable

from kvferry.instance.batching.cost_meter import CostMeter
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Admission
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.types import Capacity, Phase


class LocalQueue:
    def __init__(self, pool: DevicePool, capacity: Capacity) -> None:
        self._pool = pool
        self._capacity = capacity
        self.meter = CostMeter()
        self.running: list[Sequence] = []  # by rank; each has the blocks for its prompt
        self.waiting: list[Sequence] = []  # by rank; each holds nothing on the device
        self.arriving: set[Sequence] = set()  # done waiting, and fetching or swapping in
        self.on_admitted: Callable[[Sequence], None] = self.add
        self._outgrown: list[Sequence] = []  # running, and short of blocks for their next step

    @property
    def shortfall(self) -> int:
        """How many more blocks the running sequences need than are free."""
        return sum(sequence.table.missing_blocks for sequence in self._outgrown) - self._pool.free

    def admit(self, sequence: Sequence) -> Admission:
        capacity = self._capacity
        with self._pool.in_background():
            admission = sequence.table.reserve(capacity.watermark, capacity.lookahead_tokens)
        sequence.awaited_swaps = self._pool.swaps_begun
        return admission

    def add(self, sequence: Sequence) -> None:
        self.arriving.discard(sequence)
        has_blocks = bool(sequence.table.blocks)
        sequence.phase = Phase.RUNNING if has_blocks else Phase.WAITING
        insort(self.running if has_blocks else self.waiting, sequence, key=Sequence.rank)
        if has_blocks and sequence.table.missing_blocks:
            self._outgrown.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, with its blocks."""
        self.arriving.discard(sequence)
        for queue in (self.running, self.waiting, self._outgrown):
            if sequence in queue:
                queue.remove(sequence)

    def preempt(self) -> list[Sequence]:
        """Preempt until the rest can go on. Returns the victims, of which some wait here."""
        victims = []
        while self.shortfall > 0:
            victim = self.running[-1]
            self.remove(victim)
            victims.append(victim)
            is_swapped = victim.table.swap_out()
            if (is_swapped or victim.stays) and victim.table.can_ever_fit:
                self.add(victim)
                victim.phase = Phase.PREEMPTED
        return victims

    def admit_waiting(self) -> None:
        """To those that have outgrown theirs, and then to those that wait."""
        self._outgrown = [sequence for sequence in self._outgrown if not sequence.table.grow()]
        while (
            self.waiting
            and len(self.running) + len(self.arriving) < self._capacity.max_sequences
            and self.admit(self.waiting[0]) is Admission.NOW
        ):
            self.arriving.add(sequence := self.waiting.pop(0))
            self.on_admitted(sequence)

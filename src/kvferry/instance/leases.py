"""Sequences that hold blocks without running: prefetched for a migration, or stopped after one."""

from kvferry.instance.batching.sequence import Sequence
from kvferry.protocol.types import Phase


class Leases:
    """A gateway ends its leases itself. Their deadlines are the backstop."""

    def __init__(self) -> None:
        self._deadlines: dict[Sequence, float] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._deadlines

    def grant(self, sequence: Sequence, deadline: float) -> None:
        self._deadlines[sequence] = deadline

    def end(self, sequence: Sequence) -> None:
        self._deadlines.pop(sequence, None)

    def expired(self, now: float) -> list[Sequence]:
        return [sequence for sequence, deadline in self._deadlines.items() if deadline <= now]

    def cheapest(self) -> Sequence | None:
        """The lease to take back first. A stopped sequence's loss costs only a recomputed tail."""
        return min(self._deadlines, key=lambda s: s.phase is not Phase.STOPPED, default=None)

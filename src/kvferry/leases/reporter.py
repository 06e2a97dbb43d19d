"""When an instance tells the scheduler its load, and what it says."""

from collections.abc import Iterable

from kvferry.batcher.sequence import Sequence
from kvferry.blocks.pool import BlockPool
from kvferry.protocol.messages import SCHEDULER, Load
from kvferry.protocol.roles import Action, Send

_GROWTH_INTERVAL_S = 0.1


class LoadReporter:
    """Comings and goings are reported at once, and mere growth at intervals."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._counted: list[int] = []
        self._urgent = False
        self._reported_held = 0
        self._reported_at = 0.0

    def count(self, attempt: int) -> None:
        """Let the scheduler end its booking for `attempt`: the next report allows for it."""
        self._counted.append(attempt)
        self._urgent = True

    def hurry(self) -> None:
        self._urgent = True

    def report(self, sequences: Iterable[Sequence], now: float) -> list[Action]:
        held = self._pool.held
        grew = held > self._reported_held and now >= self._reported_at + _GROWTH_INTERVAL_S
        if not (self._urgent or grew or held < self._reported_held):
            return []
        load = Load(held, self._pool.cached, [s.resident() for s in sequences], self._counted)
        self._counted, self._urgent = [], False
        self._reported_held, self._reported_at = held, now
        return [Send(SCHEDULER, load)]

"""When an instance tells the scheduler its load, and what it says."""

from collections.abc import Iterable

from kvferry.batcher.sequence import Sequence
from kvferry.blocks.device import DevicePool
from kvferry.protocol.messages import SCHEDULER, Load
from kvferry.protocol.roles import Action, Send

_STEPS_PER_REPORT = 8


class LoadReporter:
    """Comings and goings are reported at once, and mere growth every few steps."""

    def __init__(self, pool: DevicePool) -> None:
        self.steps_left = _STEPS_PER_REPORT
        self._pool = pool
        self._counted: list[int] = []
        self._reported_held = 0
        self._strangers = (0, 0)

    def count(self, attempt: int) -> None:
        """Let the scheduler end its booking for `attempt`: the next report allows for it."""
        self._counted.append(attempt)
        self.hurry()

    def count_steps(self, steps: int) -> None:
        self.steps_left -= steps

    def hurry(self) -> None:
        self.steps_left = 0

    def note_strangers(self, blocks: int, requests: int) -> None:
        if (blocks, requests) != self._strangers:
            self._strangers = blocks, requests
            self.hurry()

    def start_over(self) -> None:
        """The scheduler is new, or has forgotten this instance."""
        self._pool.landmark_changes = dict(self._pool.landmarks)
        self.hurry()

    def report(self, sequences: Iterable[Sequence], now: float) -> list[Action]:
        pool = self._pool
        if self.steps_left > 0 and pool.held >= self._reported_held:
            return []
        residents = [sequence.resident(now) for sequence in sequences]
        blocks, strangers = self._strangers
        held = min(pool.total, pool.held + blocks)
        cached = min(pool.cached, pool.total - held)
        changes, swapped = pool.landmark_changes, pool.host.held
        load = Load(held, cached, residents, self._counted, changes, strangers, swapped)
        self._counted, pool.landmark_changes = [], {}
        self.steps_left, self._reported_held = _STEPS_PER_REPORT, pool.held
        return [Send(SCHEDULER, load)]

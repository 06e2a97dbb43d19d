"""When an instance tells the scheduler its load, and what it says."""

from collections.abc import Iterable

from kvferry.instance.batching.cost_meter import CostMeter
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.instance.blocks.idle_prefixes import IdlePrefixes
from kvferry.protocol.actions import Action, Send
from kvferry.protocol.messages import SCHEDULER, Load

_STEPS_PER_REPORT = 8


class LoadReporter:
    """Comings and goings are reported at once, and mere growth every few steps."""

    def __init__(self, pool: DevicePool, prefixes: IdlePrefixes, meter: CostMeter) -> None:
        self._prefixes = prefixes
        self._meter = meter
        self.steps_left = _STEPS_PER_REPORT
        self._pool = pool
        self._seen_attempts: list[int] = []
        self._reported_held = 0
        self._external = (0, 0)
        self._adapters = frozenset[str]()
        self._has_new_adapters = False

    def acknowledge(self, attempt: int) -> None:
        """Let the scheduler end its reservation for `attempt`: the next report allows for it."""
        self._seen_attempts.append(attempt)
        self.report_soon()

    def count_steps(self, steps: int) -> None:
        self.steps_left -= steps

    def report_soon(self) -> None:
        self.steps_left = 0

    def note_external_load(self, blocks: int, requests: int) -> None:
        if (blocks, requests) != self._external:
            self._external = blocks, requests
            self.report_soon()

    def note_adapters(self, digests: frozenset[str]) -> None:
        """Those that the engine has loaded."""
        if digests != self._adapters:
            self._adapters, self._has_new_adapters = digests, True
            self.report_soon()

    def start_over(self) -> None:
        """The scheduler is new, or has forgotten this instance."""
        self._pool.checkpoint_changes = dict(self._pool.prefix_checkpoints)
        self._prefixes.start_over()
        self._meter.start_over()
        self._has_new_adapters |= bool(self._adapters)
        self.report_soon()

    def report(self, sequences: Iterable[Sequence], now: float) -> list[Action]:
        pool = self._pool
        if self.steps_left > 0 and pool.held >= self._reported_held:
            return []
        residents = [sequence.resident(now) for sequence in sequences]
        blocks, external_requests = self._external
        held = min(pool.total, pool.held + blocks)
        cached = min(pool.cached, pool.total - held)
        load = Load(
            held,
            cached,
            residents,
            self._seen_attempts,
            pool.checkpoint_changes,
            external_requests,
            pool.swapped_out,
            self._prefixes.take_changes(now),
            self._meter.take_changes(),
            self._meter.take_steps(now, is_idle=not residents),
            self._adapters if self._has_new_adapters else None,
        )
        self._has_new_adapters = False
        self._seen_attempts, pool.checkpoint_changes = [], {}
        self.steps_left, self._reported_held = _STEPS_PER_REPORT, pool.held
        return [Send(SCHEDULER, load)]

"""Sums up an instance's latest steps, so that the scheduler can compare it with its peers."""

from collections import deque

from kvferry.protocol.costs import StepTimes

_PERIOD_S = 1.0
_SPEED_UP = 3
_SLOW_PERIODS = 3


class _StepSums:
    def __init__(self) -> None:
        self.steps = self.tokens = self.context_tokens = self.pairs = 0
        self.seconds = 0.0

    def means(self) -> StepTimes:
        sums = self.seconds, self.tokens, self.context_tokens, self.pairs
        return StepTimes(self.steps, *(one / self.steps for one in sums))


class StepTimer:
    """Steps that compute a prompt are kept apart from those that only decode."""

    def __init__(self) -> None:
        self._sums: dict[bool, _StepSums] = {}
        self._earlier = {kind: deque[StepTimes](maxlen=_SLOW_PERIODS) for kind in (False, True)}
        self._due_at = 0.0

    def add(self, steps: int, seconds: float, tokens: int, context_tokens: int, pairs: int) -> None:
        """The sizes are those of each step, and `seconds` is the time of all."""
        if not (sums := self._sums.get(pairs > 0)):
            sums = self._sums[pairs > 0] = _StepSums()
        sums.steps += steps
        sums.seconds += seconds
        sums.tokens += steps * tokens
        sums.context_tokens += steps * context_tokens
        sums.pairs += steps * pairs

    def take(self, now: float, *, is_idle: bool) -> tuple[list[StepTimes], bool]:
        """The means since the last time, if they are due, and whether a slow spell has ended."""
        if not self._sums or (now < self._due_at and not is_idle):
            return [], False
        taken, has_sped_up = [sums.means() for sums in self._sums.values()], False
        self._sums, self._due_at = {}, now + _PERIOD_S
        for times in taken:
            earlier = self._earlier[times.has_prefill]
            slower = sum(one.step_s > _SPEED_UP * times.most_s(one) for one in earlier)
            has_sped_up |= slower == _SLOW_PERIODS
            earlier.append(times)
        return taken, has_sped_up

"""Learns what an instance's work takes, from the times of its steps and copies."""

from collections.abc import Hashable
from statistics import median_low

from msgspec.structs import astuple

from kvferry.engines.step_engine import Chunk
from kvferry.instance.batching.step_timer import StepTimer
from kvferry.protocol.costs import Costs, StepTimes, Term, attention_pairs

_WEIGHT = 0.2
_REFIT_EVERY = 64
LEAST_PREFILL = 32
"""A shorter prompt says more about a step's fixed cost than about a token's."""
_MOST_FIXED_COPY_S = 0.1
_LEAST_SPREAD = 0.01
"""Samples whose two sizes are more nearly in proportion can't tell the two costs apart."""


class _Fit:
    """Fits seconds = a * x + b * y, with neither cost below 0.

    It keeps a moving average for each order of size. So it follows a change of speed, and still
    remembers what other sizes took while every sample is alike.
    """

    def __init__(self, doubtful_b: float = 0.0) -> None:
        """While the samples can't tell a from b, b takes their time up to `doubtful_b`."""
        self._doubtful_b = doubtful_b
        self.term: Term | None = None
        self._averages: dict[Hashable, tuple[float, float, float]] = {}
        self._unfitted = 0

    def add(self, x: int, y: int, seconds: float) -> bool:
        """Returns whether it fitted again."""
        size = x.bit_length(), y.bit_length()
        is_new = size not in self._averages
        old_x, old_y, old_s = self._averages.get(size, (x, y, seconds))
        self._averages[size] = _blend(old_x, x), _blend(old_y, y), _blend(old_s, seconds)
        self._unfitted += 1
        if is_due := is_new or self._unfitted >= min(_REFIT_EVERY, len(self._averages) ** 2):
            self.term, self._unfitted = (
                _least_squares([*self._averages.values()], self._doubtful_b),
                0,
            )
        return is_due

    def forget(self) -> None:
        """Its term stands until the next sample."""
        self._averages.clear()


class CostMeter:
    def __init__(self) -> None:
        self.costs = Costs()
        self.timer = StepTimer()
        self._reported = self.costs
        self._decode, self._prefill = _Fit(), _Fit()
        # Otherwise one small copy would make large ones look too slow ever to be tried.
        self._fetch, self._store = _Fit(_MOST_FIXED_COPY_S), _Fit(_MOST_FIXED_COPY_S)

    def take_changes(self) -> Costs | None:
        if self.costs is self._reported:
            return None
        terms = zip(astuple(self.costs), astuple(self._reported), strict=True)
        self._reported = self.costs
        return Costs(*(None if new is old else new for new, old in terms))

    def take_steps(self, now: float, *, is_idle: bool) -> list[StepTimes]:
        steps, has_sped_up = self.timer.take(now, is_idle=is_idle)
        if has_sped_up:  # Sizes that were last seen in a slow spell would spoil the fit for good.
            self._decode.forget()
            self._prefill.forget()
        return steps

    def start_over(self) -> None:
        self._reported = Costs()

    def note_step(self, batch: list[Chunk], duration_s: float) -> None:
        context = sum(chunk.start for chunk in batch)
        prompts = [chunk for chunk in batch if chunk.end - chunk.start > 1]
        tokens = sum(chunk.end - chunk.start + len(chunk.draft) for chunk in batch)
        pairs = sum(attention_pairs(chunk.start, chunk.end) for chunk in prompts)
        self.timer.add(1, duration_s, tokens, context, pairs)
        if not prompts:
            self.note_decode(context, duration_s)
            return
        decode_s = self.costs.decode_s(context) if self.costs.decode else 0
        self.note_prefill([(c.start, c.end) for c in prompts], duration_s - decode_s)

    def note_decode(self, context_tokens: int, duration_s: float) -> None:
        self._note(self._decode, 1, context_tokens, duration_s)

    def note_prefill(self, spans: list[tuple[int, int]], duration_s: float) -> None:
        if (tokens := sum(end - start for start, end in spans)) >= LEAST_PREFILL:
            pairs = sum(attention_pairs(*span) for span in spans)
            self._note(self._prefill, tokens, pairs, duration_s)

    def note_fetch(self, tokens: int, duration_s: float, *, from_store: bool) -> None:
        if tokens >= LEAST_PREFILL:
            self._note(self._store if from_store else self._fetch, tokens, 1, duration_s)

    def _note(self, fit: _Fit, x: int, y: int, seconds: float) -> None:
        if fit.add(x, y, max(0.0, seconds)):
            fits = self._decode, self._prefill, self._fetch, self._store
            self.costs = Costs(*(one.term for one in fits))


def _blend(old: float, new: float) -> float:
    return old + (new - old) * _WEIGHT


def _least_squares(samples: list[tuple[float, float, float]], doubtful_b: float) -> Term:
    """The longer samples count by their relative error, so that one stall can't sway the fit."""
    typical_s = max(median_low(seconds for _, _, seconds in samples), 1e-6)
    xx = xy = yy = xs = ys = 0.0
    for sample in samples:
        x, y, seconds = (value / max(sample[-1], typical_s) for value in sample)
        xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
        xs, ys = xs + x * seconds, ys + y * seconds
    if (spread := xx * yy - xy * xy) > _LEAST_SPREAD * xx * yy:
        a, b = (xs * yy - ys * xy) / spread, (ys * xx - xs * xy) / spread
        if a < 0:
            return 0.0, ys / yy
        return (a, b) if b >= 0 else (xs / xx, 0.0)
    b = min(doubtful_b, xs / xy) if xy else 0.0
    return max(0.0, xs - b * xy) / xx, b

"""How soon conversations come back, learned from the prefixes that requests extend."""

import math
from collections import OrderedDict, deque

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import IdlePrefix

_MOST_PREFIXES = 1 << 16
_REMEMBERED_S = 600.0
"""A conversation that comes back later than this counts as a new one."""
_SAMPLES = 256
_REFIT_SHARE = 1 / 16
_SLACK = 1.1


class TurnGaps:
    def __init__(self) -> None:
        self.warm_s = 0.0
        """A prefix that has been idle for less is *warm*: more likely to be extended than not."""
        self._ended: OrderedDict[BlockHash, tuple[float, int]] = OrderedDict()
        self._gaps: deque[float] = deque(maxlen=_SAMPLES)  # infinite for a first turn
        self._unfitted = 0

    def note_idle(self, prefix: IdlePrefix, now: float) -> None:
        ended = self._ended
        ended[prefix.checkpoint] = now - prefix.idle_s, prefix.tokens
        ended.move_to_end(prefix.checkpoint)
        while len(ended) > _MOST_PREFIXES or (
            ended and next(iter(ended.values()))[0] < now - _REMEMBERED_S
        ):
            ended.popitem(last=False)

    def note_turn(self, checkpoints: list[tuple[BlockHash, int]], now: float) -> int:
        """Returns the length of the prefix that it extends, which may have been evicted since."""
        last = next((one for one, _ in reversed(checkpoints) if one in self._ended), None)
        ended_at, tokens = self._ended.pop(last) if last else (-math.inf, 0)
        self._gaps.append(now - ended_at)
        self._unfitted += 1
        if self._unfitted >= _REFIT_SHARE * len(self._gaps):
            self._fit()
        return tokens

    def _fit(self) -> None:
        """As many conversations end as begin. Past `warm_s`, fewer than that come back."""
        gaps = sorted(filter(math.isfinite, self._gaps))
        warm = gaps[: max(0, 2 * len(gaps) - len(self._gaps))]
        self.warm_s, self._unfitted = _SLACK * warm[-1] if warm else 0.0, 0

"""Whether loading blocks from the store is likely to be faster than computing them."""

import math

_WEIGHT = 0.3
_LEAST_PREFILL = 32
"""A shorter prompt says more about a step's fixed cost than about a token's."""
_TRUSTED_S = 10.0
"""A store that seemed slow gets another try after this."""


class Economy:
    """Until it has seen both, it says to load."""

    def __init__(self) -> None:
        self._compute_token_s: float | None = None
        self._load_token_s: float | None = None
        self._fixed_s = math.inf
        self._asked_at = -math.inf

    def note_prefill(self, tokens: int, duration_s: float) -> None:
        if tokens >= _LEAST_PREFILL:
            self._compute_token_s = _blend(self._compute_token_s, duration_s / tokens)

    def note_load(self, tokens: int, duration_s: float, now: float) -> None:
        """The quickest is taken for the fixed cost of any."""
        if now - self._asked_at > _TRUSTED_S:
            self._fixed_s, self._load_token_s = math.inf, None
        self._asked_at, self._fixed_s = now, min(self._fixed_s, duration_s)
        if tokens:
            self._load_token_s = _blend(self._load_token_s, (duration_s - self._fixed_s) / tokens)

    def compute_s(self, tokens: int) -> float | None:
        return None if self._compute_token_s is None else tokens * self._compute_token_s

    def favours_loading(self, tokens: int, now: float) -> bool:
        if (compute_s := self.compute_s(tokens)) is None or now - self._asked_at > _TRUSTED_S:
            return True
        return self._fixed_s + tokens * (self._load_token_s or 0.0) < compute_s


def _blend(old: float | None, new: float) -> float:
    return new if old is None else old + (new - old) * _WEIGHT

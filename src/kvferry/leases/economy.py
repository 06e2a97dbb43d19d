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
        self._lookup_s: float | None = None
        self._asked_at = -math.inf

    def note_prefill(self, tokens: int, duration_s: float) -> None:
        if tokens >= _LEAST_PREFILL:
            self._compute_token_s = _blend(self._compute_token_s, duration_s / tokens)

    def note_load(self, tokens: int, duration_s: float, now: float) -> None:
        if now - self._asked_at > _TRUSTED_S:
            self._lookup_s = self._load_token_s = None
        self._asked_at = now
        if tokens:
            token_s = max(0.0, duration_s - (self._lookup_s or 0.0)) / tokens
            self._load_token_s = _blend(self._load_token_s, token_s)
        else:
            self._lookup_s = _blend(self._lookup_s, duration_s)

    def favours_loading(self, tokens: int, now: float) -> bool:
        if self._compute_token_s is None or now - self._asked_at > _TRUSTED_S:
            return True
        load_s = (self._lookup_s or 0.0) + tokens * (self._load_token_s or 0.0)
        return load_s < tokens * self._compute_token_s


def _blend(old: float | None, new: float) -> float:
    return new if old is None else old + (new - old) * _WEIGHT

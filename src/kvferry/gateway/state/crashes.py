"""Telling a request that crashes instances from those that merely run beside it.

A death is a strike against every request that had started on the instance. After a few strikes, a
request runs alone for a while. Only a death then can fail it, and surviving clears it.
"""

from dataclasses import dataclass

_STRIKES_BEFORE_ALONE = 3
_STRIKES_ALONE = 2
_LEAST_TOKENS_ALONE, _MOST_TOKENS_ALONE = 16, 256
"""An instance is set aside for so long, for each neighbour of a request that crashes them."""


@dataclass(slots=True)
class CrashBudget:
    deaths: int = 0
    alone_until: int = 0
    """The length of its output at which it is cleared. 0 unless it is a suspect."""
    _strikes: int = 0
    _strikes_alone: int = 0

    @property
    def is_spent(self) -> bool:
        return self._strikes_alone >= _STRIKES_ALONE

    def on_death(self, output_tokens: int, attempt_tokens: int, *, was_alone: bool) -> None:
        # A death before the attempt's first token is less likely to be chance.
        strikes = 1 if attempt_tokens else 2
        self.deaths += 1
        self._strikes += strikes
        self._strikes_alone += strikes * was_alone
        if self._strikes >= _STRIKES_BEFORE_ALONE:
            tokens = min(_LEAST_TOKENS_ALONE + 2 * attempt_tokens, _MOST_TOKENS_ALONE)
            self.alone_until = output_tokens + tokens

    def on_output(self, output_tokens: int) -> None:
        if output_tokens >= self.alone_until > 0:
            self.alone_until = self._strikes = self._strikes_alone = 0

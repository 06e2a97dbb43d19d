"""What work takes, in seconds. Instances measure it, and the scheduler weighs choices by it."""

from msgspec import Struct

Term = tuple[float, float]


class Costs(Struct, frozen=True, array_like=True, gc=False):
    """In an instance's report, what it hasn't measured is None."""

    decode: Term | None = None
    """For a step, and for each token of context in its batch."""
    prefill: Term | None = None
    """For each token, and for each earlier token that it attends to."""
    fetch: Term | None = None
    """For each token that is copied from a peer, and for the copy."""
    store: Term | None = None
    """The same for the KV store."""

    def decode_s(self, context_tokens: int) -> float:
        fixed_s, token_s = self.decode or _GUESSED_DECODE
        return fixed_s + token_s * context_tokens

    def prefill_s(self, start: int, end: int) -> float:
        token_s, pair_s = self.prefill or _GUESSED_PREFILL
        return token_s * (end - start) + pair_s * attention_pairs(start, end)

    def fetch_s(self, tokens: int) -> float:
        """Until a copy has been timed it is taken to be fast, so that one is tried."""
        token_s, fixed_s = self.fetch or (self.prefill_s(0, 1) / _GUESSED_FETCH_GAIN, 0.0)
        return fixed_s + token_s * tokens

    def swap_s(self, tokens: int) -> float:
        """A copy from host memory is the last part of one from a peer."""
        return (self.fetch_s(tokens) - self.fetch_s(0)) / 2

    def store_s(self, tokens: int) -> float | None:
        return self.store[0] * tokens + self.store[1] if self.store else None


def attention_pairs(start: int, end: int) -> int:
    return (end - start) * (start + end - 1) // 2


_GUESSED_DECODE = 0.02, 1e-7
_GUESSED_PREFILL = 1e-4, 0.0
_GUESSED_FETCH_GAIN = 4

"""What work takes, in seconds. Instances measure it, and the scheduler weighs choices by it."""

from msgspec import Struct

Term = tuple[float, float]

_FREE_CONTEXT_TOKENS = 1024
_FREE_PAIRS = 128 * 1024
"""So little adds hardly anything to a step's fixed cost."""


class StepTimes(Struct, frozen=True, array_like=True, gc=False):
    """Some steps of one instance. All but their number is a mean for one step."""

    steps: int
    step_s: float
    tokens: float
    """Those that it computed."""
    context_tokens: float
    pairs: float
    """The attention pairs of its prompts. A step that only decodes has none."""

    @property
    def has_prefill(self) -> bool:
        return self.pairs > 0

    def most_s(self, other: "StepTimes") -> float:
        """The most that the other's work would take here: n times the work, n times as long."""
        return self.step_s * max(
            1,
            other.tokens / self.tokens,
            other.context_tokens / (self.context_tokens + _FREE_CONTEXT_TOKENS),
            other.pairs / (self.pairs + _FREE_PAIRS),
        )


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

    def step_s(self, work: StepTimes) -> float:
        token_s, pair_s = self.prefill or _GUESSED_PREFILL
        prefill_s = token_s * work.tokens + pair_s * work.pairs if work.has_prefill else 0.0
        return self.decode_s(round(work.context_tokens)) + prefill_s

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

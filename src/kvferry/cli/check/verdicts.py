"""What a check's observations prove."""

import math
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Literal, NamedTuple

from kvferry.protocol.admin import AttemptSummary
from kvferry.protocol.errors import counted

Result = Literal["ok", "FAILED", "skipped"]
Evidence = Literal["logprobs", "tokens", "none"]
"""What can be compared of an engine's answers."""

_FLOAT32_TOLERANCE = 0.002
_16_BIT_TOLERANCE = 0.2
"""In nats. One step of a bfloat16 logit between 16 and 32 is 0.125."""
_TIMES_NOISE = 4
_FLOAT32_NOISE, _16_BIT_NOISE = 0.05, 1.0
"""Beyond this, rounding doesn't explain an undisturbed answer's difference. In float32, vLLM's
prefill and decode of a recurrent model have been seen to differ by 0.005."""
_RECOMPUTED_BLOCKS = 2


class Verdict(NamedTuple):
    result: Result
    details: str


class Prediction(NamedTuple):
    token: int
    top: dict[str, float | None]
    """The log-probabilities of the likeliest tokens. JSON gives None for what isn't finite."""


Pairs = list[tuple[Prediction, Prediction]]
"""Each position of an answer, and the same as computed from its tokens, without any cache."""


@dataclass(frozen=True)
class Continuation:
    """An attempt that took a request over, or began with a cached prefix."""

    attempt: AttemptSummary
    pairs: Pairs


@dataclass(frozen=True)
class CheckedMove(Continuation):
    digests: list[tuple[bytes | None, bytes | None]]
    """Of each copied block on the source and on the destination, where it is still there."""
    copy_s: float


@dataclass(frozen=True)
class Tolerance:
    evidence: Evidence
    nats: float
    most_noise: float

    @classmethod
    def of(cls, evidence: Evidence, *, is_float32: bool) -> "Tolerance":
        if is_float32:
            return cls(evidence, _FLOAT32_TOLERANCE, _FLOAT32_NOISE)
        return cls(evidence, _16_BIT_TOLERANCE, _16_BIT_NOISE)

    def for_noise(self) -> "Tolerance":
        return replace(self, nats=self.most_noise)

    def given_noise(self, undisturbed: Pairs) -> "Tolerance":
        """A model that rounding alone moves far gets more room."""
        noise = min(difference(undisturbed), self.most_noise)
        return replace(self, nats=max(self.nats, _TIMES_NOISE * noise))

    def judge(self, *answers: Pairs) -> Verdict:
        if self.evidence == "none":
            return Verdict("skipped", "the engine gives nothing exact to compare")
        if self.evidence == "tokens":
            is_same = all(a.token == b.token for pairs in answers for a, b in pairs)
            return Verdict(_result(is_same), "the same tokens" if is_same else "other tokens")
        worst = max(map(difference, answers))
        details = f"log-probabilities differ by {worst:.2g} (limit {self.nats:.2g})"
        return Verdict(_result(worst <= self.nats), details)


def difference(pairs: Pairs) -> float:
    """The mean over positions and their likeliest tokens, so one near-tie counts for little."""
    return fmean(_difference(a.top, b.top) for a, b in pairs)


def _difference(a: dict[str, float | None], b: dict[str, float | None]) -> float:
    """A token that only one side lists was at most as likely as the other side's last."""
    ours, theirs = ({k: v for k, v in top.items() if v is not None} for top in (a, b))
    if not (ours and theirs):
        return math.inf
    our_last, their_last = min(ours.values()), min(theirs.values())
    return fmean(abs(ours.get(k, our_last) - theirs.get(k, their_last)) for k in ours | theirs)


def judge_moves(moves: list[CheckedMove], tolerance: Tolerance) -> Verdict:
    result, details = tolerance.judge(*(move.pairs for move in moves))
    return Verdict(result, f"{details}; {_cost([move.attempt for move in moves])}")


def judge_resume(resumed: Continuation, tolerance: Tolerance) -> Verdict:
    result, details = tolerance.judge(resumed.pairs)
    return Verdict(result, f"{details}; {_cost([resumed.attempt])}")


def judge_blocks(moves: list[CheckedMove], block_size: int) -> Verdict:
    """For an engine whose KV moves. A copy is exact in any arithmetic."""
    compared = [a == b for move in moves for a, b in move.digests if a and b]
    if wrong := compared.count(False):
        return Verdict("FAILED", f"{wrong} of {len(compared)} blocks differ from the source's")
    if (computed := max(m.attempt["computed_tokens"] for m in moves)) > (
        _RECOMPUTED_BLOCKS * block_size
    ):
        return Verdict("FAILED", f"a move recomputed {computed} tokens instead of copying them")
    if not compared:
        return Verdict("FAILED", "no copied block could be read back")
    rates = [move.attempt["fetched_bytes"] / move.copy_s for move in moves if move.copy_s]
    megabytes = median(move.attempt["fetched_bytes"] for move in moves) / 1e6
    return Verdict(
        "ok",
        f"{len(compared)} blocks equal the source's; {megabytes:.1f} MB a move at "
        f"{median(rates) / 1e9:.2f} GB/s over {moves[-1].attempt['backend']}",
    )


def judge_prefix(reuse: Continuation, sent: int, tolerance: Tolerance, *, must: bool) -> Verdict:
    """An engine that doesn't `must` may have no prefix cache, or not report its use."""
    result, details = tolerance.judge(reuse.pairs)
    reused = reuse.attempt["reused_tokens"]
    if not is_reused(reuse.attempt, sent) and result != "FAILED":
        result = "FAILED" if must else "skipped"
    return Verdict(result, f"{details}; reused {reused} of {sent} tokens")


def is_reused(attempt: AttemptSummary, sent: int) -> bool:
    """Half is enough, since recurrent state is kept only at intervals."""
    return attempt["reused_tokens"] >= sent / 2


def _cost(attempts: list[AttemptSummary]) -> str:
    pause_ms = median(attempt["pause_ms"] or 0 for attempt in attempts)
    computed = max(attempt["computed_tokens"] for attempt in attempts)
    return f"pause {pause_ms:.0f} ms, {counted(computed, 'token')} computed"


def _result(has_passed: bool) -> Result:
    return "ok" if has_passed else "FAILED"

"""A request as the admin routes show it. It holds none of the request's text."""

from typing import Literal

from kvferry.gateway.state.attempts import Attempt, Origin
from kvferry.gateway.state.hops import Hops
from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.admin import AttemptSummary, RequestSummary
from kvferry.protocol.errors import Failure


def summarize(state: RequestState, gateway: str, origin: Origin, now: float) -> RequestSummary:
    last = state.attempts[-1] if state.attempts and (state.current or state.end) else None
    return RequestSummary(
        id=state.request.id,
        state=_state(state),
        model=state.request.model,
        tenant=state.request.tenant.name if state.request.tenant else None,
        gateway=gateway,
        instance=last.instance if last else None,
        prompt_tokens=len(state.request.prompt),
        output_tokens=len(state.output),
        age_ms=_ms(now - origin.began_at),
        preemptions=state.preemptions,
        swaps=state.swaps,
        error=state.end.gist if isinstance(state.end, Failure) else None,
        attempts=[_summarize_attempt(attempt, origin.began_at) for attempt in state.attempts],
        hops_ms={"tokenize": _ms(origin.tokenize_s), "queue": _ms(state.queued_s)},
    )


def add_hops(summary: RequestSummary, hops: Hops | None) -> RequestSummary:
    figures = hops.figures() if hops else {}
    means = {hop: one["mean"] for hop, one in figures.items()}
    return summary | {"hops_ms": means | summary["hops_ms"], "hops": figures}


def _summarize_attempt(attempt: Attempt, arrived_at: float) -> AttemptSummary:
    return AttemptSummary(
        instance=attempt.instance,
        reason=attempt.reason,
        first_index=attempt.first_index,
        reused_tokens=attempt.reused_tokens,
        computed_tokens=attempt.computed_tokens,
        fetched_bytes=attempt.fetched_bytes,
        backend=attempt.backend,
        pause_ms=None if attempt.pause_s is None else _ms(attempt.pause_s),
        began_ms=_ms(attempt.began_at - arrived_at),
        ended_ms=_ms((attempt.last_token_at or attempt.began_at) - arrived_at),
    )


def _state(state: RequestState) -> Literal["queued", "running", "finished", "cancelled", "failed"]:
    match state.end:
        case None:
            return "running" if state.current else "queued"
        case Failure(code="cancelled"):
            return "cancelled"
        case Failure():
            return "failed"
        case _:
            return "finished"


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)

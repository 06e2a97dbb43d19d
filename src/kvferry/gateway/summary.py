"""A request as the admin routes show it. It holds none of the request's text."""

from typing import Any

from kvferry.ledger.hops import Hops
from kvferry.ledger.ledger import Ledger
from kvferry.ledger.records import Origin
from kvferry.protocol.errors import Failure


def summarize(ledger: Ledger, gateway: str, origin: Origin, now: float) -> dict[str, Any]:
    began = origin.began_at
    last = ledger.attempts[-1] if ledger.attempts and (ledger.current or ledger.end) else None
    return {
        "id": ledger.request.id,
        "state": _state(ledger),
        "gateway": gateway,
        "instance": last.instance if last else None,
        "prompt_tokens": len(ledger.request.prompt),
        "output_tokens": len(ledger.output),
        "age_ms": _ms(now - began),
        "preemptions": ledger.preemptions,
        "swaps": ledger.swaps,
        "error": ledger.end.gist if isinstance(ledger.end, Failure) else None,
        "attempts": [
            {
                "instance": attempt.instance,
                "reason": attempt.reason,
                "first_index": attempt.first_index,
                "reused_tokens": attempt.reused_tokens,
                "computed_tokens": attempt.computed_tokens,
                "fetched_bytes": attempt.fetched_bytes,
                "backend": attempt.backend,
                "pause_ms": None if attempt.pause_s is None else _ms(attempt.pause_s),
                "began_ms": _ms(attempt.began_at - began),
                "ended_ms": _ms((attempt.last_token_at or attempt.began_at) - began),
            }
            for attempt in ledger.attempts
        ],
        "hops_ms": {"tokenize": _ms(origin.tokenize_s), "queue": _ms(ledger.queued_s)},
    }


def add_hops(summary: dict[str, Any], hops: Hops | None) -> dict[str, Any]:
    figures = hops.figures() if hops else {}
    means = {hop: one["mean"] for hop, one in figures.items()}
    return summary | {"hops_ms": means | summary["hops_ms"], "hops": figures}


def _state(ledger: Ledger) -> str:
    match ledger.end:
        case None:
            return "running" if ledger.current else "queued"
        case Failure(code="cancelled"):
            return "cancelled"
        case Failure():
            return "failed"
        case _:
            return "finished"


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)

"""What became of each request. A file of records is also a trace."""

from collections.abc import Iterable
from typing import Any

import msgspec

from kvferry.ledger.ledger import Ledger
from kvferry.protocol.errors import Failure
from kvferry.protocol.terms import Reason
from kvferry.workloads.arrivals import HASH_BLOCK_TOKENS, Arrival

MIGRATION_REASONS = (Reason.BALANCE, Reason.HANDOFF, Reason.DRAIN, Reason.FAILOVER, Reason.MANUAL)


class Record(msgspec.Struct, frozen=True, kw_only=True):
    policy: str | None
    instances: int | None
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    priority: int
    ttft_s: float | None = None
    latency_s: float | None = None
    worst_gap_s: float | None = None
    cached_tokens: int = 0
    migrations: int = 0
    preemptions: int = 0
    error: str | None = None
    hash_ids: tuple[int, ...] | msgspec.UnsetType = msgspec.UNSET
    hash_block_tokens: int | msgspec.UnsetType = msgspec.UNSET

    @classmethod
    def of(
        cls, arrival: Arrival, policy: str | None, instances: int | None, **outcome: Any
    ) -> "Record":
        asked = {
            "arrival_s": arrival.arrival_s,
            "prompt_tokens": arrival.prompt_tokens,
            "output_tokens": arrival.output_tokens,
            "priority": arrival.priority,
            "hash_ids": arrival.hash_ids or msgspec.UNSET,
        }
        if arrival.hash_ids and arrival.hash_block_tokens != HASH_BLOCK_TOKENS:
            asked["hash_block_tokens"] = arrival.hash_block_tokens
        rounded: dict[str, Any] = {
            k: round(v, 6) if isinstance(v, float) else v for k, v in (asked | outcome).items()
        }
        return cls(policy=policy, instances=instances, **rounded)


def outcome_of(ledger: Ledger) -> dict[str, Any]:
    """The fields of a record that an ended ledger can tell."""
    outcome: dict[str, Any] = {
        "cached_tokens": ledger.cached_tokens,
        "migrations": sum(attempt.reason in MIGRATION_REASONS for attempt in ledger.attempts),
        "preemptions": ledger.preemptions,
        "error": ledger.end.gist if isinstance(ledger.end, Failure) else None,
    }
    if ledger.first_token_at is not None and ledger.last_token_at is not None:
        outcome["ttft_s"] = ledger.first_token_at - ledger.arrival
        outcome["latency_s"] = ledger.last_token_at - ledger.arrival
        outcome["worst_gap_s"] = ledger.worst_gap_s
    return outcome


def encode(records: Iterable[Record]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)

"""What became of each request. A file of records is also a trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import takewhile
from operator import eq
from typing import Any

import msgspec

from kvferry.protocol.types import Reason, Tier

HASH_BLOCK_TOKENS = 512

_FIRST_TOKEN = 1000
"""Made-up tokens start past the special tokens. Any vocabulary has the last, 5,095."""


@dataclass(frozen=True, slots=True)
class Arrival:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    hash_ids: tuple[int, ...] = ()
    """An id for each block of the prompt. Equal ids mean equal blocks."""
    hash_block_tokens: int = HASH_BLOCK_TOKENS
    session: int | None = None
    model: str | None = None
    """A model's name or an adapter's, where there are several."""
    tenant: str | None = None

    def prompt(
        self, number: int, salt: str = "", earlier: "tuple[Arrival, list[int]] | None" = None
    ) -> list[int]:
        """Tokens that share prefixes as `hash_ids` say, and otherwise only with this `number`.

        It is quicker to copy the shared blocks from an `earlier` arrival's prompt of this `salt`.
        """
        size = min(self.hash_block_tokens, self.prompt_tokens) or 1
        tokens: list[int] = []
        if earlier and earlier[0].hash_block_tokens == size:
            shared = sum(takewhile(bool, map(eq, self.hash_ids, earlier[0].hash_ids)))
            tokens = earlier[1][: min(shared, len(earlier[1]) // size) * size]
        for index in range(len(tokens) // size, -(-self.prompt_tokens // size)):
            name = self.hash_ids[index] if index < len(self.hash_ids) else f"own {number}"
            digest = int.from_bytes(blake2b(f"{salt} {name}".encode(), digest_size=6).digest())
            word = [_FIRST_TOKEN + (digest >> shift) % 4096 for shift in (0, 12, 24, 36)]
            tokens += (word * (size // len(word) + 1))[:size]
        del tokens[self.prompt_tokens :]
        return tokens


MIGRATION_REASONS = (
    Reason.BALANCE,
    Reason.HANDOFF,
    Reason.DRAIN,
    Reason.FAILOVER,
    Reason.MANUAL,
    Reason.SLOW,
)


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
    session: int | msgspec.UnsetType = msgspec.UNSET
    model: str | msgspec.UnsetType = msgspec.UNSET
    tenant: str | msgspec.UnsetType = msgspec.UNSET
    tiers: dict[Tier, int] | msgspec.UnsetType = msgspec.UNSET
    """Where its cached tokens came from. A client, such as `bench serve`, cannot tell."""
    computed_tokens: int | msgspec.UnsetType = msgspec.UNSET
    """What all its attempts had to prefill. Only a simulation says."""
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
            "model": arrival.model or msgspec.UNSET,
            "tenant": arrival.tenant or msgspec.UNSET,
        }
        if arrival.session is not None:
            asked["session"] = arrival.session
        if arrival.hash_ids and arrival.hash_block_tokens != HASH_BLOCK_TOKENS:
            asked["hash_block_tokens"] = arrival.hash_block_tokens
        rounded: dict[str, Any] = {
            k: round(v, 6) if isinstance(v, float) else v for k, v in (asked | outcome).items()
        }
        return cls(policy=policy, instances=instances, **rounded)


def encode(records: Iterable[Record]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)

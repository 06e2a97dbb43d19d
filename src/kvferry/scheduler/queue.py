"""The central queue."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.messages import Submit
from kvferry.protocol.types import PdRole


@dataclass(frozen=True, eq=False, slots=True)
class Queued:
    request: str
    gateway: str
    tokens: int
    priority: int
    arrival: float
    submitted_at: float
    has_output: bool
    is_prefilled: bool
    alone: bool
    prefix_checkpoints: list[tuple[BlockHash, int]]
    timeout_s: float = math.inf
    earlier_tokens: int = 0
    """How many of them an earlier turn had computed, wherever that KV is now."""
    adapter: str = ""
    """Its adapter's digest."""
    tenant: str = ""

    @classmethod
    def of(cls, submit: Submit, gateway: str, now: float) -> "Queued":
        arrival = now - submit.age_s
        return cls(
            submit.request,
            gateway,
            submit.tokens,
            submit.priority,
            arrival,
            now,
            submit.has_output,
            submit.is_prefilled,
            submit.alone,
            submit.prefix_checkpoints,
            submit.timeout_s,
            adapter=submit.adapter,
            tenant=submit.tenant.name if submit.tenant else "",
        )

    @property
    def pd_role(self) -> PdRole:
        return "decode" if self.has_output else "prefill"

    def rank(self) -> tuple[int, float, str]:
        return self.priority, self.arrival, self.request


class Queue:
    """The most urgent request first, and the oldest among equals."""

    def __init__(self) -> None:
        self._in_order: list[Queued] = []
        self._by_request: dict[str, Queued] = {}
        self.changes = 0

    def __len__(self) -> int:
        return len(self._by_request)

    def __contains__(self, request: str) -> bool:
        return request in self._by_request

    def __iter__(self) -> Iterator[Queued]:
        """The requests that a policy may place. The one in hand may be removed along the way."""
        index = 0
        while index < len(self._in_order):
            entry = self._in_order[index]
            yield entry
            index += entry.request in self._by_request

    def add(self, entry: Queued) -> None:
        self.remove(entry.request)
        self._by_request[entry.request] = entry
        if not entry.alone:
            insort(self._in_order, entry, key=Queued.rank)

    def remove(self, request: str) -> None:
        self.changes += 1
        if (entry := self._by_request.pop(request, None)) and not entry.alone:
            del self._in_order[bisect_left(self._in_order, entry.rank(), key=Queued.rank)]

    def last_unstarted(self) -> Queued | None:
        return next((entry for entry in reversed(self._in_order) if not entry.has_output), None)

    def to_shed(self, newcomer: Queued) -> Queued:
        """Who is refused, now that the newcomer has overfilled the queue."""
        last = self.last_unstarted()
        return last if last and last.priority > newcomer.priority else newcomer

    def of_gateway(self, gateway: str) -> list[str]:
        return [entry.request for entry in self._by_request.values() if entry.gateway == gateway]

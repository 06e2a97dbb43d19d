"""What each tenant has been charged in one pool. The least charged is served first."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.protocol.usage import Used
from kvferry.scheduler.queue import Queued

_OUTPUT_WEIGHT = 0.05
_FIRST_OUTPUT_GUESS = 64.0


@dataclass(slots=True)
class _Charged:
    first_tokens: int = 0
    output_tokens: int = 0
    estimate: int = 0
    """Of its prefill. It stands in for the gateway's report, so that a burst is charged at once."""
    may_preempt: bool = False


@dataclass(eq=False)
class Share:
    weight: float = 1.0
    charged: float = 0.0
    """Computed prompt tokens and output tokens, divided by the weight."""
    requests: dict[str, _Charged] = field(default_factory=dict)
    tokens: int = 0
    """The length of all its requests, running and queued."""
    queued: int = 0
    queued_tokens: int = 0

    @property
    def running(self) -> int:
        return max(0, len(self.requests) - self.queued)

    def may_preempt(self, request: str) -> bool:
        """Only once it has had a token since it was placed, so that every one comes to an end."""
        one = self.requests.get(request)
        return bool(one and one.may_preempt)


class PoolSize(NamedTuple):
    tokens: int = 0
    slots: int = 0

    def fraction(self, tokens: int, requests: int) -> float:
        """Of its memory or of its batch slots, whichever is more."""
        return max(tokens / (self.tokens or 1), requests / (self.slots or 1))


class Standing(NamedTuple):
    """Lower goes first."""

    charged: float
    demand: float
    """How much of its share of what is in use all its requests would take. One counts as none."""

    @property
    def is_light(self) -> bool:
        return self.demand <= 1


class Shares:
    def __init__(self) -> None:
        self.by_tenant = defaultdict[str, Share](Share)
        self._most_charged = 0.0
        self._typical_output = _FIRST_OUTPUT_GUESS

    def open(self, tenant: str, weight: float, request: str, tokens: int) -> None:
        self.close(tenant, request)  # A stored response may move to another gateway.
        share = self.by_tenant[tenant]
        share.weight, share.requests[request] = weight, _Charged(tokens)
        share.tokens += tokens

    def close(self, tenant: str, request: str) -> None:
        share = self.by_tenant[tenant]
        if one := share.requests.pop(request, None):
            share.tokens -= one.first_tokens + one.output_tokens
        if one and one.output_tokens:
            self._typical_output += (one.output_tokens - self._typical_output) * _OUTPUT_WEIGHT

    def lift(self, tenant: str) -> None:
        """It is about to queue. Whatever it left to the others until now is not owed to it."""
        if not (share := self.by_tenant[tenant]).queued:
            share.charged = max(share.charged, min(self._least_waiting, self._most_charged))

    def on_placed(self, queued: Queued, uncomputed_tokens: int) -> None:
        share = self.by_tenant[queued.tenant]
        one = share.requests.get(queued.request) or _Charged()
        one.may_preempt = False
        if not queued.has_output:
            self._charge(share, uncomputed_tokens - one.estimate)
            one.estimate = uncomputed_tokens

    def on_used(self, tenant: str, used: Used) -> None:
        share = self.by_tenant[tenant]
        if one := share.requests.get(used.request):
            self._charge(share, used.computed_tokens + used.output_tokens - one.estimate)
            one.estimate, one.may_preempt = 0, used.can_pause
            one.output_tokens += used.output_tokens
            share.tokens += used.output_tokens

    def standings(self, pool: PoolSize) -> dict[str, Standing]:
        """Two allowances also decide the order. They are never charged, so they don't add up.

        A running request will produce more, or one tenant would take all blocks that free up at
        once. A light tenant may run ahead by the unused part of its share of the pool's memory,
        so its bursts don't wait for the others to catch up.
        """
        shares, weights = self.by_tenant, self._active_weight
        in_use = sum(pool.fraction(s.tokens - s.queued_tokens, s.running) for s in shares.values())
        standings = {}
        for tenant, share in shares.items():
            requests = share.running + share.queued
            wanted = pool.fraction(share.tokens, requests) if requests > 1 else 0
            demand = wanted * weights / share.weight / (in_use or 1e-9)
            coming = share.running * self._typical_output / 2 / share.weight
            ahead = max(0, 1 - demand) * pool.tokens / weights
            standings[tenant] = Standing(share.charged + coming - ahead, demand)
        return standings

    def forgive(self, tenants: list[str], tokens: float) -> None:
        """Shorten each one's lead over those that wait, by its share of so many tokens."""
        least, each = self._least_waiting, tokens / self._active_weight
        for share in (self.by_tenant[tenant] for tenant in tenants):
            if share.charged > least:
                share.charged = max(least, share.charged - each)

    def forget_idle(self) -> None:
        """One that is ahead of a waiting tenant is kept, or a pause would cancel its lead."""
        least = self._least_waiting
        for tenant, share in list(self.by_tenant.items()):
            if not (share.requests or share.queued) and share.charged <= least:
                del self.by_tenant[tenant]

    @property
    def _least_waiting(self) -> float:
        return min((one.charged for one in self.by_tenant.values() if one.queued), default=math.inf)

    @property
    def _active_weight(self) -> float:
        return sum(one.weight for one in self.by_tenant.values() if one.requests or one.queued) or 1

    def _charge(self, share: Share, tokens: int) -> None:
        share.charged += tokens / share.weight
        self._most_charged = max(self._most_charged, share.charged)

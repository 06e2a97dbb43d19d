"""What each tenant has been charged in one pool. The least charged is served first."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.protocol.usage import Used
from kvferry.scheduler.queue import Queued

_OUTPUT_WEIGHT = 0.05
_FIRST_OUTPUT_GUESS = 64.0
_LEAST_PROGRESS = 4
"""A request is preempted only after this many tokens in one place, so every one comes to an end."""


@dataclass(slots=True)
class _Charged:
    estimate: int = 0
    """Of its prefill. It stands in for the gateway's report, so that a burst is charged at once."""
    output_tokens: int = 0
    placed_at_token: int = 0
    can_pause: bool = False


@dataclass(eq=False)
class Share:
    weight: float = 1.0
    charged: float = 0.0
    """Computed prompt tokens and output tokens, divided by the weight."""
    queued: int = 0
    requests: dict[str, _Charged] = field(default_factory=dict)

    @property
    def running(self) -> int:
        return max(0, len(self.requests) - self.queued)

    def may_preempt(self, request: str) -> bool:
        one = self.requests.get(request)
        return bool(
            one and one.can_pause and one.output_tokens - one.placed_at_token >= _LEAST_PROGRESS
        )


class Standing(NamedTuple):
    """Lower goes first."""

    charged: float
    is_light: bool
    """It has no more requests, running and queued, than its share of those that are running."""


class Shares:
    def __init__(self) -> None:
        self.by_tenant = defaultdict[str, Share](Share)
        self._most_charged = 0.0
        self._typical_output = _FIRST_OUTPUT_GUESS

    def open(self, tenant: str, weight: float, request: str) -> None:
        share = self.by_tenant[tenant]
        share.weight, share.requests[request] = weight, _Charged()

    def close(self, tenant: str, request: str) -> None:
        one = self.by_tenant[tenant].requests.pop(request, None)
        if one and one.output_tokens:
            self._typical_output += (one.output_tokens - self._typical_output) * _OUTPUT_WEIGHT

    def lift(self, tenant: str) -> None:
        """It is about to queue. Whatever it left to the others until now is not owed to it."""
        if not (share := self.by_tenant[tenant]).queued:
            waiting = (one.charged for one in self.by_tenant.values() if one.queued)
            share.charged = max(share.charged, min(waiting, default=self._most_charged))

    def on_placed(self, queued: Queued, uncomputed_tokens: int) -> None:
        share = self.by_tenant[queued.tenant]
        one = share.requests.get(queued.request) or _Charged()
        one.placed_at_token = one.output_tokens
        if not queued.has_output:
            self._charge(share, uncomputed_tokens - one.estimate)
            one.estimate = uncomputed_tokens

    def on_used(self, tenant: str, used: Used) -> None:
        share = self.by_tenant[tenant]
        one = share.requests.get(used.request) or _Charged()
        self._charge(share, used.computed_tokens + used.output_tokens - one.estimate)
        one.estimate, one.can_pause = 0, used.can_pause
        one.output_tokens += used.output_tokens

    def standings(self, pool_tokens: int) -> dict[str, Standing]:
        """Two allowances decide the order, but they are never charged, so they don't add up.

        A running request will produce more, or one tenant would take all blocks that free up at
        once. A light tenant may run ahead by its share of the pool's memory, so its bursts don't
        wait for the others to catch up.
        """
        shares = self.by_tenant.values()
        weights, running = self._active_weight, sum(share.running for share in shares)
        standings = {}
        for tenant, share in self.by_tenant.items():
            is_light = share.running + share.queued <= max(1, running * share.weight / weights)
            coming = share.running * self._typical_output / 2 / share.weight
            ahead = pool_tokens / weights if is_light else 0
            standings[tenant] = Standing(share.charged + coming - ahead, is_light)
        return standings

    def forgive(self, standings: dict[str, Standing], prefill_tokens: float) -> None:
        """A light tenant's lead shrinks by its share of what the pool could have prefilled.

        Long answers can fill a pool while they produce few tokens. A light tenant's prompts would
        outrun those, although they take little from anyone.
        """
        shares, tokens = self.by_tenant, prefill_tokens / self._active_weight
        lowest = min((one.charged for one in shares.values() if one.queued), default=math.inf)
        for tenant, share in shares.items():
            if standings[tenant].is_light and share.charged > lowest:
                share.charged = max(lowest, share.charged - tokens)

    def forget_idle(self) -> None:
        """One that is ahead of a waiting tenant is kept, or pausing would cancel its lead."""
        shares = self.by_tenant
        lowest = min((one.charged for one in shares.values() if one.queued), default=None)
        for tenant, share in list(shares.items()):
            if not (share.requests or share.queued) and (lowest is None or share.charged <= lowest):
                del shares[tenant]

    @property
    def _active_weight(self) -> float:
        return sum(one.weight for one in self.by_tenant.values() if one.requests or one.queued) or 1

    def _charge(self, share: Share, tokens: int) -> None:
        share.charged += tokens / share.weight
        self._most_charged = max(self._most_charged, share.charged)

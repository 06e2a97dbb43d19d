"""One tenant's `max_concurrent` and `tokens_per_minute`, across all gateways and pools."""

import math
from collections import Counter, defaultdict

from kvferry.protocol.errors import Failure, counted
from kvferry.protocol.types import Tenant
from kvferry.protocol.usage import MINUTE_S, RecentTokens, TokensByAge

_DURATION_WEIGHT = 0.1


class Account:
    """Tokens come from a bucket that holds a minute's worth. Answers may overdraw it."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.pending_tokens = 0
        """The prompts that have been admitted, and have yet to start."""
        self._choices = Counter[str]()
        """How many each HTTP request has open."""
        self._recent = defaultdict[str, RecentTokens](RecentTokens)
        """By gateway."""
        self._full_at = -math.inf
        self._duration_s = 0.0

    def update(self, tenant: Tenant, now: float) -> None:
        """A higher limit pays off what is owed at its own rate. A lower one takes no longer."""
        old, new = self.tenant.tokens_per_minute or 0, tenant.tokens_per_minute or math.inf
        if old < new and self._full_at > now:
            self._full_at = now + (self._full_at - now) * old / new
        self.tenant = tenant

    def refusal(self, request: str, now: float) -> Failure | None:
        if completion_of(request) in self._choices:
            return None
        name, most = self.tenant.name, self.tenant.max_concurrent
        if (wait_s := self._full_at_with(self.pending_tokens + 1, now) - now - MINUTE_S) > 1e-9:
            limit = counted(self.tenant.tokens_per_minute or 0, "token")
            why = f"The tenant {name!r} has used its {limit} a minute (tokens_per_minute)."
            return Failure("rate_limited", why, wait_s)
        if most is not None and len(self._choices) >= most:
            limit = counted(most, "request")
            why = f"The tenant {name!r} may have only {limit} at once (max_concurrent)."
            return Failure("rate_limited", why, max(1.0, self._duration_s / max(1, most)))
        return None

    def open(self, request: str) -> None:
        self._choices[completion_of(request)] += 1

    def close(self, request: str, duration_s: float) -> None:
        completion = completion_of(request)
        self._choices[completion] -= 1
        if not self._choices[completion]:
            del self._choices[completion]
        weight = _DURATION_WEIGHT if self._duration_s else 1
        self._duration_s += (duration_s - self._duration_s) * weight

    def spend(self, gateway: str, tokens: int, now: float) -> None:
        self._recent[gateway].add(tokens, now)
        self._full_at = self._full_at_with(tokens, now)

    def restore(self, gateway: str, spent: TokensByAge, now: float) -> None:
        """Take a gateway's word for its last minute, in place of what was known of that."""
        recent = self._recent[gateway] = RecentTokens()
        for age_s, tokens in spent:
            recent.add(tokens, now - age_s)
        known, self._full_at = self._full_at, -math.inf
        for age_s, tokens in sorted(self._spent(now), reverse=True):
            self._full_at = self._full_at_with(tokens, now - age_s)
        self._full_at = max(known, self._full_at)

    def tokens_last_minute(self, now: float) -> int:
        return sum(tokens for _, tokens in self._spent(now))

    def expire(self, now: float) -> bool:
        """Forget the gateways that have been quiet, and say whether nothing is left to know."""
        for gateway in [name for name, recent in self._recent.items() if not recent.by_age(now)]:
            del self._recent[gateway]
        return not (self._choices or self._recent or self._full_at > now)

    def _spent(self, now: float) -> TokensByAge:
        return [spent for recent in self._recent.values() for spent in recent.by_age(now)]

    def _full_at_with(self, tokens: int, time: float) -> float:
        limit = self.tenant.tokens_per_minute
        return max(self._full_at, time) + tokens * MINUTE_S / limit if limit else -math.inf


def completion_of(request: str) -> str:
    return request.partition(".")[0]

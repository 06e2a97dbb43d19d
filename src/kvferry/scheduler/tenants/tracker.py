"""Follows each tenant's requests from their admission to their end.

A request counts only while its gateway's link lasts, and a gateway lists its requests on each new
link. So no place is held for a request that has ended.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.protocol.admin import TenantStatus
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import EarlierUsage, Submit, UsageReport
from kvferry.protocol.types import Pool, Tenant
from kvferry.protocol.usage import Begun, TokensByAge
from kvferry.scheduler.tenants.account import Account, completion_of
from kvferry.scheduler.tenants.shares import Shares

_EXPIRE_EVERY_S = 5.0


@dataclass(slots=True)
class _Admitted:
    account: Account
    shares: Shares
    opened_at: float
    pending_tokens: int = 0


class TenantTracker:
    def __init__(self, shares_in: Callable[[Pool, float], Shares]) -> None:
        self.accounts: dict[str, Account] = {}
        self._shares_in = shares_in
        self._open = defaultdict[str, dict[str, _Admitted]](dict)
        """By gateway and request."""
        self._last_refused: dict[str, tuple[str, Failure]] = {}
        """By gateway. A completion's other choices follow its first, and are refused with it."""
        self._expire_at = 0.0

    def __len__(self) -> int:
        return sum(map(len, self._open.values()))

    def admit(self, gateway: str, submit: Submit, tenant: Tenant, now: float) -> Failure | None:
        """Only a new request is refused, and only it has the tenant's latest limits."""
        if submit.request in self._open[gateway]:
            return None
        completion = completion_of(submit.request)
        if (refused := self._last_refused.get(gateway)) and refused[0] == completion:
            return refused[1]
        account = self._account(tenant)
        if not submit.already_accepted:
            account.update(tenant, now)
            if refusal := account.refusal(submit.request, now):
                self._last_refused[gateway] = completion, refusal
                return refusal
        tracked = self._track(gateway, submit, account, now)
        if not submit.already_accepted:
            tracked.pending_tokens = submit.tokens
            account.pending_tokens += submit.tokens
        return None

    def on_usage(self, gateway: str, usage: UsageReport, now: float) -> None:
        for used in usage.requests:
            if tracked := self._open[gateway].get(used.request):
                account = tracked.account
                account.pending_tokens -= tracked.pending_tokens
                tracked.pending_tokens = 0
                account.spend(gateway, used.prompt_tokens + used.output_tokens, now)
                tracked.shares.on_used(account.tenant.name, used)
                if used.is_over:
                    self._close(gateway, used.request, now)

    def on_earlier_usage(self, gateway: str, earlier: EarlierUsage, now: float) -> None:
        spent = defaultdict[Account, TokensByAge](list)
        for tenant, tokens in reversed(earlier.recent_tokens):  # The latest limits come last.
            spent[self._account(tenant)] += tokens
        for account, tokens in spent.items():
            account.restore(gateway, tokens, now)
        for begun in earlier.requests:
            self._track(gateway, begun, self._account(begun.tenant), now)

    def on_closed(self, gateway: str, now: float) -> None:
        for request in list(self._open[gateway]):
            self._close(gateway, request, now)
        del self._open[gateway]
        self._last_refused.pop(gateway, None)

    def tick(self, now: float) -> None:
        if now >= self._expire_at:
            self._expire_at = now + _EXPIRE_EVERY_S
            self.accounts = {n: one for n, one in self.accounts.items() if not one.expire(now)}

    def statuses(self, now: float) -> list[TenantStatus]:
        queued, running = Counter[str](), Counter[str]()
        for shares in {one.shares for some in self._open.values() for one in some.values()}:
            queued.update({name: share.queued for name, share in shares.by_tenant.items()})
            running.update({name: share.running for name, share in shares.by_tenant.items()})
        return [
            TenantStatus(
                name=name,
                weight=account.tenant.weight,
                queued=queued[name],
                running=running[name],
                tokens_last_minute=account.tokens_last_minute(now),
            )
            for name, account in sorted(self.accounts.items())
            if name
        ]

    def _account(self, tenant: Tenant) -> Account:
        if tenant.name not in self.accounts:
            self.accounts[tenant.name] = Account(tenant)
        return self.accounts[tenant.name]

    def _track(self, gateway: str, one: Submit | Begun, account: Account, now: float) -> _Admitted:
        shares = self._shares_in(one.pool, now)
        tracked = self._open[gateway][one.request] = _Admitted(account, shares, now)
        account.open(one.request)
        shares.open(account.tenant.name, account.tenant.weight, one.request, one.tokens)
        return tracked

    def _close(self, gateway: str, request: str, now: float) -> None:
        tracked = self._open[gateway].pop(request)
        account = tracked.account
        account.pending_tokens -= tracked.pending_tokens
        account.close(request, now - tracked.opened_at)
        tracked.shares.close(account.tenant.name, request)

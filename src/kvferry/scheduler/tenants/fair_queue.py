"""The central queue of a pool that has tenants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvferry.scheduler.queue import Queue, Queued
from kvferry.scheduler.tenants.shares import Shares, Standing
from kvferry.scheduler.view import Cluster


class TenantTurn(NamedTuple):
    """Lower goes first."""

    priority: int
    standing: Standing
    tenant: str
    first: Queued


class FairQueue(Queue):
    """It also keeps each tenant's requests apart, and can show a policy only some."""

    def __init__(self, shares: Shares, earlier: Queue) -> None:
        super().__init__()
        self.by_tenant = defaultdict[str, Queue](Queue)
        self._shares = shares
        self._shown: Iterable[Queued] | None = None
        self._last_shown: Iterable[Queued] | None = None
        for entry in earlier._by_request.values():
            self.add(entry)

    def __iter__(self) -> Iterator[Queued]:
        return super().__iter__() if self._shown is None else iter(self._shown)

    def add(self, entry: Queued) -> None:
        super().add(entry)
        self.by_tenant[entry.tenant].add(entry)
        share = self._shares.by_tenant[entry.tenant]
        share.queued += 1
        share.queued_tokens += entry.tokens

    def remove(self, request: str) -> None:
        if entry := self._by_request.get(request):
            share = self._shares.by_tenant[entry.tenant]
            share.queued -= 1
            share.queued_tokens -= entry.tokens
            (own := self.by_tenant[entry.tenant]).remove(request)
            if not own:
                del self.by_tenant[entry.tenant]
        super().remove(request)

    def turns(self, cluster: Cluster, standings: dict[str, Standing]) -> list[TenantTurn]:
        """A request that no instance could take, however empty, holds nobody up."""
        if not any(cluster.open()):
            return []
        turns = []
        for tenant, own in self.by_tenant.items():
            if first := next((queued for queued in own if _has_instance(queued, cluster)), None):
                turns.append(TenantTurn(first.priority, standings[tenant], tenant, first))
        return sorted(turns)

    def to_shed(self, newcomer: Queued) -> Queued:
        """The least urgent and youngest of the tenant that has queued the most for its weight."""

        def excess(tenant: str) -> tuple[float, bool]:
            share = self._shares.by_tenant[tenant]
            return share.queued / share.weight, tenant == newcomer.tenant

        for tenant in sorted(self.by_tenant, key=excess, reverse=True):
            if tenant == newcomer.tenant:
                break
            if last := self.by_tenant[tenant].last_unstarted():
                return last
        return self.by_tenant[newcomer.tenant].to_shed(newcomer)

    @contextmanager
    def showing(self, requests: Iterable[Queued]) -> Iterator[None]:
        self.changes += requests is not self._last_shown
        self._shown = self._last_shown = requests
        try:
            yield
        finally:
            self._shown = None


def _has_instance(queued: Queued, cluster: Cluster) -> bool:
    return any(one.can_ever_fit(queued.tokens) for one in cluster.by_room(queued.gateway))

"""The scheduler of a whole cluster. Each pool has a `Scheduler` of its own, with its own queue."""

from collections import Counter
from itertools import count

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.control import Membership
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import (
    CannotMigrate,
    Closed,
    ConnectedTo,
    EarlierUsage,
    FollowsAnother,
    Hello,
    Message,
    Migrate,
    Reject,
    Submit,
    UsageReport,
)
from kvferry.protocol.types import Pool
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.tenants.shares import Shares
from kvferry.scheduler.tenants.tracker import TenantTracker
from kvferry.scheduler.view import InstanceView

_ATTEMPTS_PER_POOL = 1 << 36
_REPLACED_S = 30.0
"""A version that has been gone for this long, while another serves, isn't just restarting."""
_REPLACED = Failure("shutting_down", "This request's version of the model has been replaced.")
_FORGOTTEN_S = 600.0
"""What was learned of a pool's costs and conversations outlasts its instances by this long."""


class PoolSchedulers:
    def __init__(
        self, settings: SchedulerSettings, policy: type[Policy], first_attempt: int
    ) -> None:
        """`first_attempt` must be far from the ids that any earlier scheduler gave out."""
        self.settings = settings
        self.pools: dict[Pool, Scheduler] = {}
        self.reach: dict[str, frozenset[str]] = {}
        self.submitted = Counter[str]()
        """By model."""
        self.tenants = TenantTracker(self._shares_in)
        self._policy = policy
        self._first_attempts = count(first_attempt, _ATTEMPTS_PER_POOL)
        self._membership = Membership()
        self._pool_of: dict[str, Pool] = {}
        self._follow_another: set[str] = set()
        """The instances that have a link to an earlier scheduler."""
        self._present_at: dict[Pool, float] = {}

    @property
    def instances(self) -> dict[str, InstanceView]:
        return {id: i for one in self.pools.values() for id, i in one.state.instances.items()}

    @property
    def queued(self) -> int:
        return sum(one.state.queued for one in self.pools.values())

    @property
    def is_leading(self) -> bool:
        """Any scheduler places its own gateways' requests, but only one that leads does more."""
        if not (instances := sum(len(one.state.instances) for one in self.pools.values())):
            return bool(self.reach)
        return 2 * len(self._follow_another) < instances

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        if isinstance(message, Hello) and message.instance:
            self._pool_of[sender] = message.instance.pool
        if (pool := self._pool_of.get(sender)) is None:
            return self._on_gateway(sender, message, now)
        match message:
            case FollowsAnother(is_so):
                (self._follow_another.add if is_so else self._follow_another.discard)(sender)
            case Closed():
                self._follow_another.discard(sender)
                del self._pool_of[sender]
        return self._scheduler(pool, now).handle(sender, message, now)

    def follow(self, membership: Membership, now: float) -> list[Action]:
        """Empty the instances that are leaving, and say `ReportEmptied` of each when it is."""
        self._membership = membership
        for one in self.pools.values():
            one.drainer.order(membership.leaving, membership.grace_s, now)
        return self.tick(now)

    def tick(self, now: float) -> list[Action]:
        self._find_superseded()
        self._end_absent_pools(now)
        self.tenants.tick(now)
        return [action for one in self.pools.values() for action in one.tick(now)]

    def _on_gateway(self, gateway: str, message: Message, now: float) -> list[Action]:
        match message:
            case Submit(request, pool=pool, tenant=tenant):
                if tenant and (refusal := self.tenants.admit(gateway, message, tenant, now)):
                    return [Send(gateway, Reject(request, refusal))]
                self.submitted[pool.model] += 1
                return self._scheduler(pool, now).handle(gateway, message, now)
            case UsageReport():
                self.tenants.on_usage(gateway, message, now)
                return []
            case EarlierUsage():
                self.tenants.on_earlier_usage(gateway, message, now)
            case Migrate():
                return self._on_migrate(gateway, message, now)
            case ConnectedTo(instances):
                self.reach[gateway] = instances
            case Closed() | FollowsAnother(True):  # It submits its queued requests elsewhere.
                self.reach.pop(gateway, None)
                self.tenants.on_closed(gateway, now)
                message = Closed()
        # A request or an attempt is known to one of them, and the others ignore it.
        return [a for one in self.pools.values() for a in one.handle(gateway, message, now)]

    def _on_migrate(self, gateway: str, ask: Migrate, now: float) -> list[Action]:
        if (pool := self._pool_of.get(ask.source)) is None:
            why = f"its instance, {ask.source}, isn't reporting"
        elif ask.to and (other := self._pool_of.get(ask.to, pool)) != pool:
            what = "model" if other.model != pool.model else "version of its model"
            why = f"{ask.to} serves another {what}"
        else:
            return self._scheduler(pool, now).handle(gateway, ask, now)
        return [Send(gateway, CannotMigrate(ask.request, why))]

    def _scheduler(self, pool: Pool, now: float) -> Scheduler:
        if not (scheduler := self.pools.get(pool)):
            policy, first_attempt = self._policy(self.settings), next(self._first_attempts)
            scheduler = Scheduler(self.settings, policy, first_attempt, lambda: self.is_leading)
            scheduler.state.reach.update(self.reach)
            scheduler.drainer.order(self._membership.leaving, self._membership.grace_s, now)
            self.pools[pool], self._present_at[pool] = scheduler, now
        return scheduler

    def _shares_in(self, pool: Pool, now: float) -> Shares:
        return self._scheduler(pool, now).placement.share_among_tenants()

    def _find_superseded(self) -> None:
        """A pool remains so even if the version that took its place then loses its instances."""
        staying = {pool for pool, one in self.pools.items() if one.drainer.has_staying_instance}
        versions = staying | {status.pool for status in self._membership.pools}
        for pool, one in self.pools.items():
            if pool in staying:
                one.drainer.is_superseded = False
            elif any(other.model == pool.model and other != pool for other in versions):
                one.drainer.is_superseded = True

    def _end_absent_pools(self, now: float) -> None:
        """Fail the requests that no instance will come for, and in the end forget their pool."""
        listed = {status.pool: status for status in self._membership.pools}
        for pool, one in list(self.pools.items()):
            status = listed.get(pool)
            if status and status.failure:
                one.reject_queued(Failure("engine_failed", status.failure), spares_streams=True)
            if status or one.state.instances:
                self._present_at[pool] = now
            absent_s = now - self._present_at[pool]
            if absent_s > _REPLACED_S and one.drainer.is_superseded:
                one.reject_queued(_REPLACED, spares_streams=False)
            if absent_s > _FORGOTTEN_S and not (one.state.queued or pool in self._pool_of.values()):
                del self.pools[pool], self._present_at[pool]

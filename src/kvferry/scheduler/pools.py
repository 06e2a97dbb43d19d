"""The scheduler of a whole cluster. Each pool has a `Scheduler` of its own, with its own queue."""

from collections.abc import Mapping
from itertools import count

from kvferry.protocol.actions import Action
from kvferry.protocol.messages import (
    Closed,
    ConnectedTo,
    FollowsAnother,
    Hello,
    Message,
    Migrate,
    Submit,
)
from kvferry.protocol.types import Pool, Reason
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import InstanceView

_ATTEMPTS_PER_POOL = 1 << 36


class PoolSchedulers:
    def __init__(
        self, settings: SchedulerSettings, policy: type[Policy], first_attempt: int
    ) -> None:
        """`first_attempt` must be far from the ids that any earlier scheduler gave out."""
        self.pools: dict[Pool, Scheduler] = {}
        self.reach: dict[str, frozenset[str]] = {}
        self._settings = settings
        self._policy = policy
        self._first_attempts = count(first_attempt, _ATTEMPTS_PER_POOL)
        self._pool_of: dict[str, Pool] = {}
        self._leaving: Mapping[str, Reason] = {}
        self._grace_s: Mapping[str, float] = {}

    @property
    def instances(self) -> dict[str, InstanceView]:
        return {id: i for one in self.pools.values() for id, i in one.state.instances.items()}

    @property
    def is_leading(self) -> bool:
        if not (instances := self.instances):
            return bool(self.reach)
        follow_another = sum(len(one.state.follow_another) for one in self.pools.values())
        return 2 * follow_another < len(instances)

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Submit():
                return self._scheduler(message.pool, now).handle(sender, message, now)
            case Hello(instance=info) if info:
                self._pool_of[sender] = info.pool
            case Migrate():
                pool = self._pool_of.get(message.source, Pool())
                return self._scheduler(pool, now).handle(sender, message, now)
            case ConnectedTo(instances):
                self.reach[sender] = instances
            case Closed() | FollowsAnother(True):
                self.reach.pop(sender, None)
        if sender not in self._pool_of:  # A gateway's request or attempt is known to one of them.
            return [a for one in self.pools.values() for a in one.handle(sender, message, now)]
        pool = self._pool_of.pop(sender) if isinstance(message, Closed) else self._pool_of[sender]
        return self._scheduler(pool, now).handle(sender, message, now)

    def drain(
        self, leaving: Mapping[str, Reason], now: float, grace_s: Mapping[str, float] | None = None
    ) -> list[Action]:
        self._leaving, self._grace_s = leaving, grace_s or {}
        return [a for one in self.pools.values() for a in one.drain(leaving, now, grace_s)]

    def tick(self, now: float) -> list[Action]:
        actions = [action for one in self.pools.values() for action in one.tick(now)]
        for pool in self.pools.keys() - self._pool_of.values():
            if not self.pools[pool].state.queued:
                del self.pools[pool]
        return actions

    def _scheduler(self, pool: Pool, now: float) -> Scheduler:
        if not (scheduler := self.pools.get(pool)):
            policy, first_attempt = self._policy(self._settings), next(self._first_attempts)
            scheduler = self.pools[pool] = Scheduler(self._settings, policy, first_attempt)
            scheduler.state.reach.update(self.reach)
            scheduler.drain(self._leaving, now, self._grace_s)
        return scheduler

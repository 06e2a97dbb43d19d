"""Makes room for a tenant that is under its share, by preempting one that is over."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, takewhile

from kvferry.protocol.types import Phase, Reason, Resident
from kvferry.scheduler.policies.base import Assign
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.tenants.fair_queue import FairQueue
from kvferry.scheduler.tenants.room import ADMIT_STEPS, AMPLE_STEPS, headroom, with_room
from kvferry.scheduler.tenants.shares import Shares, Standing
from kvferry.scheduler.view import NOT_ADMITTED, Cluster, InstanceView

LIGHT_WAIT_S = 0.1
"""How long a light tenant's request waits for room to free up by itself."""
STALL_S = 0.5
"""Another tenant's request preempts only once nothing has been placed for this long."""

_ROOM_WAIT_S = 1.0
"""A victim's blocks are free when its step ends. The request waits for them on the instance."""
_CANDIDATES = 8
_MOST_PER_TICK = 16


class _Holdings:
    """How many instances' worth of blocks or batch slots each tenant holds, for its weight."""

    def __init__(self, cluster: Cluster, shares: Shares, standings: dict[str, Standing]) -> None:
        self.held = defaultdict[str, float](float)
        self._shares = shares
        self._standings = standings
        for instance in cluster.instances.values():
            for resident in instance.residents:
                if resident.tenant in standings and resident.attempt not in instance.departing:
                    self.held[resident.tenant] += self.size(resident, instance)

    def size(self, one: Resident | Queued, instance: InstanceView) -> float:
        capacity = instance.capacity
        share = max(instance.blocks_for(one.tokens) / capacity.blocks, 1 / capacity.max_sequences)
        return share / self._shares.by_tenant[one.tenant].weight

    def must_yield(self, resident: Resident, held: float, queued: Queued, wanted: float) -> bool:
        """It can't hold both ways, so two tenants never take the same room back and forth."""
        its, waiters = self._standings.get(resident.tenant), self._standings[queued.tenant]
        if not its or (resident.priority, its) <= (queued.priority, waiters):
            return False
        if its.is_light != waiters.is_light:
            return waiters.is_light
        return resident.tenant != queued.tenant and round(held - wanted, 9) > 0


class Preemptor:
    def __init__(
        self, cluster: Cluster, queue: FairQueue, shares: Shares, reservations: Reservations
    ) -> None:
        self._cluster = cluster
        self._queue = queue
        self._shares = shares
        self._reservations = reservations

    def tick(
        self, standings: dict[str, Standing], stalled_s: float, now: float
    ) -> Iterator[Assign]:
        """Yields the requests that it has made room for. A policy might want more of it."""
        if len(standings) < 2:
            return
        self._requeue_light_waiters(standings)
        if not (waiting := list(islice(self._waiting(standings, stalled_s, now), _MOST_PER_TICK))):
            return
        holdings = _Holdings(self._cluster, self._shares, standings)
        for queued in waiting:
            if not (to := self._make_room(queued, holdings, now)):
                return
            holdings.held[queued.tenant] += holdings.size(queued, to)
            yield Assign(queued, to)
            to.cooling_until[next(reversed(to.reserved))] = now + _ROOM_WAIT_S

    def _waiting(
        self, standings: dict[str, Standing], stalled_s: float, now: float
    ) -> Iterator[Queued]:
        """The requests of the light tenants whose turn is next, or else the next one."""
        turns = self._queue.turns(self._cluster, standings)
        for turn in takewhile(lambda turn: turn.standing.is_light, turns):
            own = self._queue.by_tenant[turn.tenant]
            yield from (queued for queued in own if now - queued.submitted_at >= LIGHT_WAIT_S)
        if turns and not turns[0].standing.is_light:
            first = turns[0].first
            has_stalled = min(stalled_s, now - first.submitted_at) >= STALL_S
            if has_stalled and not any(with_room(self._cluster, first, AMPLE_STEPS)):
                yield first

    def _make_room(self, queued: Queued, holdings: _Holdings, now: float) -> InstanceView | None:
        cluster = self._cluster
        plans = (
            (instance, victims)
            for instance in chain(
                cluster.holding_prefix(queued, 1), cluster.by_room(queued.gateway)
            )
            if (victims := self._victims(queued, instance, holdings)) is not None
        )
        plan = min(islice(plans, _CANDIDATES), key=lambda one: _cost(queued, *one), default=None)
        if not plan:
            return None
        instance, victims = plan
        for victim in victims:
            holdings.held[victim.tenant] -= holdings.size(victim, instance)
            if victim.phase is Phase.STOPPED:
                instance.departing.add(victim.attempt)
                self._reservations.drop_lease(victim, instance, now)
            else:
                self._reservations.requeue(victim, instance, Reason.PREEMPT)
        return instance

    def _victims(
        self, queued: Queued, instance: InstanceView, holdings: _Holdings
    ) -> list[Resident] | None:
        """The least urgent and youngest of those that hold the most. None if they are too few."""
        held = holdings.held.copy()
        wanted = held[queued.tenant] + holdings.size(queued, instance)

        def must_yield(resident: Resident) -> bool:
            return holdings.must_yield(resident, held[resident.tenant], queued, wanted)

        over = list(filter(must_yield, instance.residents))
        if not (over and instance.can_ever_fit(queued.tokens)):
            return None
        gone = [
            resident for resident in instance.residents if resident.attempt in instance.departing
        ]
        victims: list[Resident] = []
        for resident in sorted(over, key=lambda r: (-r.priority, -held[r.tenant], r.age_s)):
            if _fits_without(queued, instance, gone + victims):
                break
            if must_yield(resident) and self._may_go(resident, instance):
                victims.append(resident)
                held[resident.tenant] -= holdings.size(resident, instance)
        return victims if _fits_without(queued, instance, gone + victims) else None

    def _may_go(self, resident: Resident, instance: InstanceView) -> bool:
        attempt = resident.attempt
        if resident.alone or attempt in instance.departing or attempt in instance.cooling_until:
            return False
        if resident.phase is Phase.STOPPED:  # It holds its blocks until a decode instance has room.
            return resident.is_handoff
        return self._shares.by_tenant[resident.tenant].may_preempt(resident.request)

    def _requeue_light_waiters(self, standings: dict[str, Standing]) -> None:
        """An instance swaps out its youngest request, whoever's it is, and leaves it to wait."""
        if not self._cluster.totals.waiting or all(one.is_light for one in standings.values()):
            return
        for instance in self._cluster.instances.values():
            for resident in instance.movable() if instance.waiting else ():
                standing = standings.get(resident.tenant)
                if resident.phase in NOT_ADMITTED and standing and standing.is_light:
                    self._reservations.requeue(resident, instance, Reason.PREEMPT)


def _fits_without(queued: Queued, instance: InstanceView, gone: list[Resident]) -> bool:
    if len(gone) == len(instance.residents) + len(instance.reserved):
        return True
    requests = instance.requests - sum(resident.phase is not Phase.STOPPED for resident in gone)
    room = instance.room + sum(instance.blocks_for(resident.tokens) for resident in gone)
    needed = instance.blocks_for(instance.unshared_tokens(queued)) + headroom(instance, ADMIT_STEPS)
    return requests < instance.capacity.max_sequences and room >= needed


def _cost(queued: Queued, instance: InstanceView, victims: list[Resident]) -> int:
    """The tokens to compute before its first one, and those that may have to be computed again."""
    uncached = queued.tokens - instance.cached_tokens(queued)
    return instance.prefill_tokens + uncached + sum(victim.tokens for victim in victims)

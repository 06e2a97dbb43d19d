"""Makes room for a tenant that is under its share, by preempting one that is over."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

from kvferry.protocol.types import Phase, Reason, Resident
from kvferry.scheduler.policies.base import Assign
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.tenants.fair_queue import FairQueue
from kvferry.scheduler.tenants.room import ADMIT_STEPS, AMPLE_STEPS, fits, headroom, with_room
from kvferry.scheduler.tenants.shares import Shares, Standing
from kvferry.scheduler.view import NOT_ADMITTED, Cluster, InstanceView

WAIT_S = 0.1
"""After this, a request preempts a tenant that holds `FAR_OVER` times as much for its weight."""
FAR_OVER = 2.0
STALL_S = 1.0
"""Once nothing has been placed for this long, holding any more is enough."""

_CLAIM_S = 1.0
"""A victim's blocks are free when its step ends. After this, room is made again."""
_CLAIM_STEPS = ADMIT_STEPS // 2
"""The others grow meanwhile, so a claim is met with less headroom than was made."""
_CANDIDATES = 8
_MOST_CLAIMS = 16


class _Claim(NamedTuple):
    instance: InstanceView
    deadline: float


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

    def is_over(self, tenant: str, held: float, waiter: str, wanted: float) -> bool:
        """It can't be true both ways, so two tenants never take the same room back and forth."""
        its, waiters = self._standings[tenant], self._standings[waiter]
        if its.is_light != waiters.is_light:
            return waiters.is_light
        return tenant != waiter and held > wanted * (1 + 1e-9)

    def goes_after(self, resident: Resident, queued: Queued) -> bool:
        if not (standing := self._standings.get(resident.tenant)):
            return False
        return (resident.priority, standing) > (queued.priority, self._standings[queued.tenant])


class Preemptor:
    def __init__(
        self, cluster: Cluster, queue: FairQueue, shares: Shares, reservations: Reservations
    ) -> None:
        self._cluster = cluster
        self._queue = queue
        self._shares = shares
        self._reservations = reservations
        self._claims: dict[Queued, _Claim] = {}
        """The requests for which room is being made."""

    def tick(
        self, standings: dict[str, Standing], stalled_s: float, now: float
    ) -> Iterator[Assign]:
        """Yields the requests whose room is there. A policy might want more of it."""
        if len(standings) > 1:
            self._requeue_swapped(standings)
            if waiting := list(islice(self._waiting(standings, now), _MOST_CLAIMS)):
                holdings = _Holdings(self._cluster, self._shares, standings)
                for queued, claim in self._claims.items():
                    if queued.tenant in standings:
                        holdings.held[queued.tenant] += holdings.size(queued, claim.instance)
                for queued in waiting:
                    has_stalled = min(stalled_s, now - queued.submitted_at) > STALL_S
                    if not self._claim(queued, holdings, 1 if has_stalled else FAR_OVER, now):
                        break
                    stalled_s = 0
        for queued, (instance, deadline) in list(self._claims.items()):
            is_open = instance in self._cluster.open_to(queued.gateway)
            if queued.request not in self._queue or not is_open or now > deadline:
                del self._claims[queued]
            elif fits(queued, instance, _CLAIM_STEPS):
                del self._claims[queued]
                yield Assign(queued, instance)

    def _waiting(self, standings: dict[str, Standing], now: float) -> Iterator[Queued]:
        """Those of the light tenants that are next, or else of the one tenant that is."""
        turns = self._queue.turns(self._cluster, standings)
        light = list(takewhile(lambda turn: turn.standing.is_light, turns))
        for turn in light or turns[:1]:
            if light or not any(with_room(self._cluster, turn.first, AMPLE_STEPS)):
                for queued in islice(self._queue.by_tenant[turn.tenant], _MOST_CLAIMS):
                    if now - queued.submitted_at >= WAIT_S and queued not in self._claims:
                        yield queued

    def _claim(self, queued: Queued, holdings: _Holdings, margin: float, now: float) -> bool:
        cluster = self._cluster
        able = chain(cluster.holding_prefix(queued, 1), cluster.by_room(queued.gateway))
        plans = (
            (instance, victims)
            for instance in able
            if (victims := self._victims(queued, instance, holdings, margin)) is not None
        )
        plan = min(islice(plans, _CANDIDATES), key=lambda p: _cost(queued, *p), default=None)
        if not plan:
            return False
        instance, victims = plan
        for victim in victims:
            holdings.held[victim.tenant] -= holdings.size(victim, instance)
            if victim.phase is Phase.STOPPED:
                self._reservations.drop_lease(victim, instance, now)
            else:
                self._reservations.requeue(victim, instance, Reason.PREEMPT)
        holdings.held[queued.tenant] += holdings.size(queued, instance)
        self._claims[queued] = _Claim(instance, now + _CLAIM_S)
        return True

    def _victims(
        self, queued: Queued, instance: InstanceView, holdings: _Holdings, margin: float
    ) -> list[Resident] | None:
        """The least urgent and youngest of those that hold the most. None if they are too few."""
        held = holdings.held.copy()
        wanted = margin * (held[queued.tenant] + holdings.size(queued, instance))

        def is_over(resident: Resident) -> bool:
            return holdings.is_over(resident.tenant, held[resident.tenant], queued.tenant, wanted)

        over = [r for r in instance.residents if holdings.goes_after(r, queued) and is_over(r)]
        if not (over and instance.can_ever_fit(queued.tokens)):
            return None
        is_claimed = any(claim.instance is instance for claim in self._claims.values())
        short = instance.blocks_for(instance.unshared_tokens(queued))
        if not is_claimed:
            short += headroom(instance, ADMIT_STEPS) - instance.room
        needs_slot = instance.requests + is_claimed > instance.capacity.max_sequences - 1
        victims: list[Resident] = []
        for resident in sorted(over, key=lambda r: (-r.priority, -held[r.tenant], r.age_s)):
            if (short > 0 or needs_slot) and is_over(resident) and self._may_go(resident, instance):
                victims.append(resident)
                held[resident.tenant] -= holdings.size(resident, instance)
                short -= instance.blocks_for(resident.tokens)
                needs_slot = needs_slot and resident.phase is Phase.STOPPED
        is_emptied = len(victims) == len(instance.residents) and not is_claimed
        return victims if is_emptied or (short <= 0 and not needs_slot) else None

    def _may_go(self, resident: Resident, instance: InstanceView) -> bool:
        attempt = resident.attempt
        if resident.alone or attempt in instance.departing or attempt in instance.cooling_until:
            return False
        if (
            resident.phase is Phase.STOPPED
        ):  # It only holds blocks until a decode instance has room.
            return resident.is_handoff
        is_placed = resident.phase is not Phase.ARRIVING
        return is_placed and self._shares.by_tenant[resident.tenant].may_preempt(resident.request)

    def _requeue_swapped(self, standings: dict[str, Standing]) -> None:
        """An instance swaps out its youngest request, whoever's it is. It would wait there."""
        if not self._cluster.totals.waiting or all(one.is_light for one in standings.values()):
            return
        for instance in self._cluster.instances.values():
            for resident in instance.movable() if instance.waiting else ():
                standing = standings.get(resident.tenant)
                if resident.phase in NOT_ADMITTED and standing and standing.is_light:
                    self._reservations.requeue(resident, instance, Reason.PREEMPT)


def _cost(queued: Queued, instance: InstanceView, victims: list[Resident]) -> int:
    """The tokens to compute before its first one, and those that may have to be computed again."""
    uncached = queued.tokens - instance.cached_tokens(queued)
    return instance.prefill_tokens + uncached + sum(victim.tokens for victim in victims)

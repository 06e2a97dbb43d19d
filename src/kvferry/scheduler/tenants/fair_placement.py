"""Decides whose request a policy sees next, so that every policy keeps to the tenants' shares."""

import math
from collections.abc import Callable, Iterator

from kvferry.protocol.actions import TICK_S
from kvferry.scheduler.policies.base import Assign, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.tenants.fair_queue import FairQueue, TenantTurn
from kvferry.scheduler.tenants.preemption import Preemptor
from kvferry.scheduler.tenants.room import ADMIT_STEPS, AMPLE_STEPS, with_room
from kvferry.scheduler.tenants.shares import PoolSize, Shares, Standing
from kvferry.scheduler.view import Cluster, InstanceView

_PREFILL_WAITING_S = 0.4
_DEMAND_BESIDE_PROMPTS = 0.5
"""While prompts are what the pool is short of, only so light a tenant is forgiven."""
_PROMPT = 1024
"""A pool's speed of prefill is that for prompts of this many tokens."""


class FairPlacement:
    def __init__(
        self,
        cluster: Cluster,
        policy: Policy,
        shares: Shares,
        reservations: Reservations,
        dispatch: Callable[[Assign, float], None],
    ) -> None:
        self._queue = cluster.queue = FairQueue(shares, cluster.queue)
        self._cluster = cluster
        self._policy = policy
        self._shares = shares
        self._dispatch = dispatch
        self._preemptor = Preemptor(cluster, self._queue, shares, reservations)
        self._placed_at = 0.0
        self._size = PoolSize()
        self._last_turns: list[TenantTurn] = []
        self._changes = 0

    def place(self, now: float) -> None:
        while self._queue and self._place_next(now):
            self._placed_at = now

    def in_turn(self) -> Iterator[Queued]:
        """Each must leave the queue before the next is asked for."""
        while turns := self._turns():
            yield turns[0].first

    def tick(self, now: float) -> None:
        self._last_turns = []
        capacities = [instance.capacity for instance in self._cluster.instances.values()]
        tokens = sum(one.blocks * one.block_size for one in capacities)
        self._size = PoolSize(tokens, sum(one.max_sequences for one in capacities))
        if self._cluster.pd_role != "decode":
            self._forgive_light_tenants()
        for assign in self._preemptor.tick(self._standings(), now - self._placed_at, now):
            self._dispatch(assign, now)
            self._placed_at = now

    def _forgive_light_tenants(self) -> None:
        """Long answers can fill a pool while they produce few tokens.

        A light tenant's prompts would outrun those, although they take little from anyone. So its
        lead shrinks by its share of what the pool could have prefilled in the time.
        """
        instances, standings = self._cluster.instances.values(), self._standings()
        most_demand = _DEMAND_BESIDE_PROMPTS if any(map(_has_prefill_waiting, instances)) else 1
        light = [tenant for tenant, one in standings.items() if one.demand <= most_demand]
        token_s = self._cluster.costs.prefill_s(0, _PROMPT) / _PROMPT
        self._shares.forgive(light, len(instances) * TICK_S / token_s if token_s else math.inf)

    def _standings(self) -> dict[str, Standing]:
        return self._shares.standings(self._size)

    def _turns(self) -> list[TenantTurn]:
        """Every load report asks, so the order stands until the queue changes or the next tick."""
        if not self._last_turns or self._changes != self._queue.changes:
            self._last_turns = self._queue.turns(self._cluster, self._standings())
            self._changes = self._queue.changes
        return self._last_turns

    def _place_next(self, now: float) -> bool:
        """A tenant that waits for room keeps its turn, or small requests would take every block."""
        for turn in self._turns():
            roomy = list(with_room(self._cluster, turn.first, ADMIT_STEPS))
            ready = [instance for instance in roomy if not _has_prefill_waiting(instance)]
            if roomy and not ready and not turn.standing.is_light:
                return False
            if self._policy.stays:
                if roomy and self._offer_instances(turn.first, ready or roomy, now):
                    return True
            elif self._offer_requests(turn.tenant, now):
                return True
            if not any(with_room(self._cluster, turn.first, AMPLE_STEPS)):
                return False
        return False

    def _offer_requests(self, tenant: str, now: float) -> bool:
        """The policy chooses among the tenant's requests. After one, it may be another's turn."""
        with self._queue.showing(self._queue.by_tenant[tenant]):
            assign = next(iter(self._policy.place(self._cluster, now)), None)
        if assign:
            self._dispatch(assign, now)
        return assign is not None

    def _offer_instances(self, queued: Queued, instances: list[InstanceView], now: float) -> bool:
        """A policy that would let the request wait on an instance sees only those with room."""
        cluster, reach = self._cluster, self._cluster.reach
        cluster.reach = {queued.gateway: frozenset(instance.id for instance in instances)}
        with self._queue.showing([queued]):
            for assign in self._policy.place(cluster, now):
                self._dispatch(assign, now)
        cluster.reach = reach
        return queued.request not in self._queue


def _has_prefill_waiting(instance: InstanceView) -> bool:
    """More would only queue inside the engine, where no tenant has a share."""
    if not (step_tokens := instance.capacity.max_step_tokens):  # Its prefill can't be told.
        return False
    return instance.prefill_tokens >= step_tokens or instance.prefill_s() >= _PREFILL_WAITING_S

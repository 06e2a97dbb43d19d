"""Asks the policy where queued requests go.

Under disaggregation, prefill and decode each have a policy that sees only their own instances. What
one can't take is offered to the other, so no policy needs to know of disaggregation.
"""

from kvferry.protocol.types import Phase, Reason, Resident
from kvferry.scheduler.cache.prefix_fetches import PrefixFetches
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.policies.base import Assign, Evict, Move, MovePrefix, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.tenants.fair_placement import FairPlacement
from kvferry.scheduler.tenants.shares import Shares
from kvferry.scheduler.view import NOT_ADMITTED, Cluster, Demand, InstanceView


class Placement:
    def __init__(
        self,
        state: ClusterState,
        reservations: Reservations,
        fetches: PrefixFetches,
        policy: Policy,
        settings: SchedulerSettings,
    ) -> None:
        self._state = state
        self._reservations = reservations
        self._fetches = fetches
        self._is_adaptive = settings.disaggregate == "adaptive"
        self._policies = {
            cluster: policy if pd_role != "prefill" else type(policy)(settings)
            for pd_role, cluster in state.clusters.items()
        }
        self.shares: Shares | None = None
        self._fair: dict[Cluster, FairPlacement] = {}

    def share_among_tenants(self) -> Shares:
        """From its first tenant on, a pool's requests wait only where they can take turns."""
        if not (shares := self.shares):
            shares = self.shares = Shares()
            self._reservations.stays, self._reservations.is_paced = False, True
            self._fair = {
                cluster: FairPlacement(cluster, policy, shares, self._reservations, self.dispatch)
                for cluster, policy in self._policies.items()
            }
        return shares

    def place(self, now: float) -> None:
        if is_disaggregated := len(self._policies) > 1:
            self._state.regroup()
        for cluster, policy in self._policies.items():
            if self._fair:
                self._fair[cluster].place(now)
            elif cluster.queue:
                for assign in policy.place(cluster, now):
                    self.dispatch(assign, now)
        if is_disaggregated:
            decode, prefill = self._policies
            self._overflow(decode, prefill, now)
            self._overflow(prefill, decode, now)

    def rebalance(self, now: float, *, may_migrate: bool) -> None:
        if self.shares:
            self.shares.forget_idle()
            for fair in self._fair.values():
                fair.tick(now)
        for cluster, policy in self._policies.items():
            for decision in policy.rebalance(cluster, now):
                match decision:
                    case Move(resident, source, to):
                        if not may_migrate:
                            break
                        if _is_free_to_move(resident, source, to):
                            self._reservations.migrate(resident, source, to, Reason.BALANCE)
                    case MovePrefix(prefix, source, to) if may_migrate and self._state.is_leading():
                        self._fetches.move(prefix, source, to, now)
                    case Evict(resident, source):
                        self._reservations.requeue(resident, source, Reason.PREEMPT)
        if "prefill" in self._state.clusters:
            self._free_held_blocks(now)
            self._free_early_leases(now)

    def assign(self, assign: Assign, now: float, is_handoff: bool = False) -> int:
        queued, to = assign.queued, assign.to
        source = assign.source if assign.source is not to and to.capacity.moves_blocks else None
        self._state.dequeue(queued.request)
        if queued.adapter:
            to.adapters |= {queued.adapter}
        cached = max(holder.cached_tokens(queued) for holder in (to, source or to))
        demand = Demand(
            to.unshared_tokens(queued), 1 if queued.is_prefilled else queued.tokens - cached
        )
        if self.shares:
            self.shares.on_placed(queued, demand.uncomputed_tokens)
        attempt = self._reservations.reserve(
            queued.gateway,
            queued.request,
            demand,
            to,
            is_handoff=is_handoff,
            queued_s=now - queued.submitted_at,
            fetch_from=source,
            waits=bool(self.shares) and not to.fits(demand.tokens),  # for a preemption under way
        )
        if source:
            self._fetches.follow(attempt, source, to, source.cache.extended_by(queued))
        return attempt

    def dispatch(self, assign: Assign, now: float) -> None:
        """A decode instance is reserved at once, so that KV can move during the prefill."""
        queued = assign.queued
        if assign.to.unit.pd_role != "prefill":
            self.assign(assign, now)
            return
        decode = self._state.clusters["decode"]
        destination = self._offer(queued, decode, now)
        attempt = self.assign(assign, now, bool(destination) or self._must_wait_for(decode, queued))
        if destination:
            demand = Demand(destination.unshared_tokens(queued), 1, is_migration=True)
            self._reservations.reserve(
                queued.gateway, queued.request, demand, destination, None, attempt, Reason.HANDOFF
            )

    def _overflow(self, full: Cluster, other: Cluster, now: float) -> None:
        for queued in self._fair[full].in_turn() if self._fair else full.queue:
            if self._must_wait_for(full, queued) or not (to := self._offer(queued, other, now)):
                return
            self.assign(Assign(queued, to), now)

    def _must_wait_for(self, cluster: Cluster, queued: Queued) -> bool:
        return not self._is_adaptive and any(cluster.healthy(queued.gateway))

    def _offer(self, queued: Queued, cluster: Cluster, now: float) -> InstanceView | None:
        """Where the other P/D role would put it, if that has blocks to spare."""
        if cluster.queue:
            return None
        cluster.queue.add(queued)
        assign = next(iter(self._policies[cluster].place(cluster, now)), None)
        cluster.queue.remove(queued.request)
        return assign.to if assign and assign.to.fits(assign.to.unshared_tokens(queued)) else None

    def _free_held_blocks(self, now: float) -> None:
        """With no decode instance left, blocks that wait for one would keep requests out."""
        prefill = self._state.clusters["prefill"]
        for source in prefill.instances.values() if prefill.queue else ():
            for resident in source.residents:
                if resident.phase is Phase.STOPPED and resident.request in prefill.queue:
                    self._reservations.drop_lease(resident, source, now)

    def _free_early_leases(self, now: float) -> None:
        """Nobody waits to decode behind a prompt that hasn't begun, which may be waiting for it."""
        prefill, decode = self._state.clusters["prefill"], self._state.clusters["decode"]
        if not prefill.totals.waiting:
            return
        residents = [r for instance in prefill.instances.values() for r in instance.residents]
        unstarted = {resident.request for resident in residents if resident.phase in NOT_ADMITTED}
        prefilled = {resident.request for resident in residents if resident.phase is Phase.STOPPED}
        for holder in decode.instances.values():
            # A lease also holds a slot for its adapter, and a wait for one of those isn't reported.
            may_lack_slot = holder.adapters and any(
                r.request in prefilled for r in holder.residents
            )
            for resident in holder.residents if holder.waiting or may_lack_slot else ():
                if resident.phase is Phase.ARRIVING and resident.request in unstarted:
                    self._reservations.drop_lease(resident, holder, now)


def _is_free_to_move(resident: Resident, source: InstanceView, to: InstanceView) -> bool:
    """Recomputing a request costs as much as the preemption that moving it might prevent."""
    has_no_blocks = resident.phase in NOT_ADMITTED
    is_cheap = has_no_blocks or (source.capacity.moves_blocks and to.capacity.moves_blocks)
    return is_cheap and not resident.alone

"""Asks the policy where queued requests go.

Under disaggregation each side has a policy of its own, which sees only that side. What one side
can't take is offered to the other's policy, so no policy needs to know of sides.
"""

from kvferry.protocol.terms import Phase, Reason, Resident
from kvferry.scheduler.bookings import Bookings
from kvferry.scheduler.fleet import Fleet
from kvferry.scheduler.policy import Evict, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import UNSEATED, Claim, Cluster, InstanceView


class Placement:
    def __init__(
        self, fleet: Fleet, bookings: Bookings, policy: Policy, settings: SchedulerSettings
    ) -> None:
        self._fleet = fleet
        self._bookings = bookings
        self._is_adaptive = settings.disaggregate == "adaptive"
        self._policies = {
            cluster: policy if side != "prefill" else type(policy)(settings)
            for side, cluster in fleet.clusters.items()
        }

    def place(self, now: float) -> None:
        if has_sides := len(self._policies) > 1:
            self._fleet.regroup()
        for cluster, policy in self._policies.items():
            if cluster.queue:
                for assign in policy.place(cluster, now):
                    self._dispatch(assign.queued, assign.to, now)
        if has_sides:
            decode, prefill = self._policies
            self._overflow(decode, prefill, now)
            self._overflow(prefill, decode, now)

    def rebalance(self, now: float, *, may_migrate: bool) -> None:
        for cluster, policy in self._policies.items():
            for decision in policy.rebalance(cluster, now):
                match decision:
                    case Move(resident, source, to):
                        if not may_migrate:
                            break
                        if _is_free_to_move(resident, source, to):
                            self._bookings.migrate(resident, source, to, Reason.BALANCE)
                    case Evict(resident, source):
                        self._bookings.recall(resident, source, Reason.PREEMPT)
        if "prefill" in self._fleet.clusters:
            self._free_held_blocks(now)

    def assign(self, queued: Queued, to: InstanceView, now: float, hands_over: bool = False) -> int:
        self._fleet.dequeue(queued.request)
        uncomputed = 1 if queued.is_prefilled else queued.tokens - to.cached_tokens(queued)
        claim = Claim(to.unshared_tokens(queued), uncomputed)
        return self._bookings.book(
            queued.gateway,
            queued.request,
            claim,
            to,
            hands_over=hands_over,
            queued_s=now - queued.submitted_at,
        )

    def _dispatch(self, queued: Queued, to: InstanceView, now: float) -> None:
        """Any room to decode is booked at once, so that the blocks can follow the prefill."""
        if to.unit.side != "prefill":
            self.assign(queued, to, now)
            return
        decode = self._fleet.clusters["decode"]
        taker = self._offer(queued, decode, now)
        attempt = self.assign(queued, to, now, bool(taker) or self._must_wait_for(decode, queued))
        if taker:
            claim = Claim(taker.unshared_tokens(queued), 1, is_migration=True)
            self._bookings.book(
                queued.gateway, queued.request, claim, taker, None, attempt, Reason.HANDOFF
            )

    def _overflow(self, full: Cluster, other: Cluster, now: float) -> None:
        for queued in full.queue:
            if self._must_wait_for(full, queued) or not (to := self._offer(queued, other, now)):
                return
            self.assign(queued, to, now)

    def _must_wait_for(self, cluster: Cluster, queued: Queued) -> bool:
        return not self._is_adaptive and any(cluster.healthy(queued.gateway))

    def _offer(self, queued: Queued, cluster: Cluster, now: float) -> InstanceView | None:
        """Where the other side would put it, if that has room to spare."""
        if cluster.queue:
            return None
        cluster.queue.add(queued)
        assign = next(iter(self._policies[cluster].place(cluster, now)), None)
        cluster.queue.remove(queued.request)
        return assign.to if assign and assign.to.fits(assign.to.unshared_tokens(queued)) else None

    def _free_held_blocks(self, now: float) -> None:
        """With the decode side lost, blocks that wait for it would keep their own requests out."""
        prefill = self._fleet.clusters["prefill"]
        for source in prefill.instances.values() if prefill.queue else ():
            for resident in source.residents:
                if resident.phase is Phase.STOPPED and resident.request in prefill.queue:
                    self._bookings.revoke(resident, source, now)


def _is_free_to_move(resident: Resident, source: InstanceView, to: InstanceView) -> bool:
    """Recomputing a request costs as much as the preemption that moving it might prevent."""
    has_no_blocks = resident.phase in UNSEATED
    is_cheap = has_no_blocks or (source.capacity.moves_blocks and to.capacity.moves_blocks)
    return is_cheap and not resident.alone

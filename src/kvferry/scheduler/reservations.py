"""Reserves blocks for each decision, until the instance reports the attempt or it is given up."""

from dataclasses import dataclass
from itertools import count

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.messages import SCHEDULER, DropLease, Place, Release, Requeue
from kvferry.protocol.types import Reason, Resident
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.view import Demand, InstanceView

_REPORT_WAIT_S = 5.0
"""How long a reservation outlives a `Run` that its instance never got."""
_COOL_DOWN_S = 1.0
_DROP_AGAIN_S = 0.2


@dataclass
class _Reservation:
    gateway: str
    to: InstanceView
    source: InstanceView | None
    replaces: int | None
    deadline: float | None = None  # set once settled; until then the gateway's link is the limit


class Reservations:
    def __init__(self, state: ClusterState, policy: Policy, first_attempt: int) -> None:
        self.actions: list[Action] = []
        self.stays, self.is_paced = policy.stays, policy.paces_prefill
        self._state = state
        self._attempts = count(first_attempt)
        self._open: dict[int, _Reservation] = {}

    def __len__(self) -> int:
        return len(self._open)

    def reserve(
        self,
        gateway: str,
        request: str,
        demand: Demand,
        to: InstanceView,
        source: InstanceView | None = None,
        replaces: int | None = None,
        reason: Reason = Reason.DISPATCH,
        is_handoff: bool = False,
        queued_s: float = 0.0,
        fetch_from: InstanceView | None = None,
        waits: bool = False,
    ) -> int:
        """Returns the attempt. Given a `source`, the one that it `replaces` counts as leaving."""
        attempt = next(self._attempts)
        self._open[attempt] = _Reservation(gateway, to, source, replaces)
        to.reserved[attempt] = demand
        to.refresh()
        if source and replaces is not None:
            source.departing.add(replaces)
            source.refresh()
        place = Place(
            request,
            attempt,
            to.id,
            self.stays or waits,
            replaces,
            reason,
            is_handoff,
            queued_s,
            fetch_from.id if fetch_from else None,
            self.is_paced,
        )
        self.actions.append(Send(gateway, place))
        return attempt

    def hold(self, demand: Demand, to: InstanceView, deadline: float) -> int:
        """Reserve blocks for an attempt of the scheduler's own, which no gateway acknowledges."""
        attempt = next(self._attempts)
        self._open[attempt] = _Reservation(SCHEDULER, to, None, None, deadline)
        to.reserved[attempt] = demand
        to.refresh()
        return attempt

    def migrate(
        self, resident: Resident, source: InstanceView, to: InstanceView, reason: Reason
    ) -> None:
        if resident.gateway in self._state.reach:
            gateway, request = resident.gateway, resident.request
            demand = Demand(resident.tokens, resident.uncomputed_tokens, is_migration=True)
            is_handoff = resident.is_handoff and to.unit.pd_role == "prefill"
            self.reserve(gateway, request, demand, to, source, resident.attempt, reason, is_handoff)

    def requeue(self, resident: Resident, source: InstanceView, reason: Reason) -> None:
        if resident.gateway in self._state.reach:
            source.departing.add(resident.attempt)
            source.refresh()
            requeue = Requeue(resident.request, resident.attempt, reason)
            self.actions.append(Send(resident.gateway, requeue))

    def drop_lease(self, resident: Resident, holder: InstanceView, now: float) -> None:
        if resident.attempt in holder.cooling_until:
            return
        holder.cooling_until[resident.attempt] = now + _DROP_AGAIN_S
        if resident.gateway == SCHEDULER:
            self.actions.append(Send(holder.id, Release(resident.attempt)))
        else:
            drop = DropLease(resident.request, resident.attempt)
            self.actions.append(Send(resident.gateway, drop))

    def on_seen(self, attempts: list[int]) -> None:
        for attempt in attempts:
            if attempt in self._open and self._open[attempt].deadline is not None:
                del self._open[attempt]

    def on_ack(self, attempt: int, started: bool, now: float) -> None:
        if not (reservation := self._open.get(attempt)):
            return
        if started and attempt in reservation.to.reserved:
            reservation.deadline = now + _REPORT_WAIT_S
            return
        self._release(attempt)
        if not started and reservation.source and reservation.replaces is not None:
            reservation.source.departing.discard(reservation.replaces)
            reservation.source.cooling_until[reservation.replaces] = now + _COOL_DOWN_S
            reservation.source.refresh()

    def on_closed(self, peer: str, now: float) -> None:
        for attempt, reservation in list(self._open.items()):
            if peer in (reservation.gateway, reservation.to.id):
                self.on_ack(attempt, False, now)

    def tick(self, now: float) -> None:
        for attempt, reservation in list(self._open.items()):
            if reservation.deadline is not None and now >= reservation.deadline:
                self._release(attempt)
        for instance in self._state.instances.values():
            if instance.cooling_until:
                instance.cooling_until = {
                    a: end for a, end in instance.cooling_until.items() if end > now
                }

    def _release(self, attempt: int) -> None:
        instance = self._open.pop(attempt).to
        if instance.reserved.pop(attempt, None) is not None:
            instance.refresh()

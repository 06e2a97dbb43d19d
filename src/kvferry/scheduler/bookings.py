"""Carries decisions out: books their room, tells the gateway, and follows each to its end."""

from dataclasses import dataclass
from itertools import count

from kvferry.protocol.messages import Place, Recall, Revoke
from kvferry.protocol.roles import Action, Send
from kvferry.protocol.terms import Reason, Resident
from kvferry.scheduler.fleet import Fleet
from kvferry.scheduler.view import Claim, InstanceView

_COUNT_WAIT_S = 5.0
"""How long a booking outlives a `Run` that its instance never got."""
_REST_S = 1.0
_REVOKE_AGAIN_S = 0.2


@dataclass
class _Booking:
    gateway: str
    to: InstanceView
    source: InstanceView | None
    replaces: int | None
    deadline: float | None = None  # set once settled; until then the gateway's link is the limit


class Bookings:
    def __init__(self, fleet: Fleet, stays: bool, first_attempt: int) -> None:
        self.actions: list[Action] = []
        self._fleet = fleet
        self._stays = stays
        self._attempts = count(first_attempt)
        self._open: dict[int, _Booking] = {}

    def __len__(self) -> int:
        return len(self._open)

    def book(
        self,
        gateway: str,
        request: str,
        claim: Claim,
        to: InstanceView,
        source: InstanceView | None = None,
        replaces: int | None = None,
        reason: Reason = Reason.DISPATCH,
        hands_over: bool = False,
        queued_s: float = 0.0,
    ) -> int:
        """Returns the attempt. Given a `source`, the one that it `replaces` counts as leaving."""
        attempt = next(self._attempts)
        self._open[attempt] = _Booking(gateway, to, source, replaces)
        to.booked[attempt] = claim
        to.refresh()
        if source and replaces is not None:
            source.departing.add(replaces)
            source.refresh()
        place = Place(request, attempt, to.id, self._stays, replaces, reason, hands_over, queued_s)
        self.actions.append(Send(gateway, place))
        return attempt

    def migrate(
        self, resident: Resident, source: InstanceView, to: InstanceView, reason: Reason
    ) -> None:
        if resident.gateway in self._fleet.reach:
            gateway, request = resident.gateway, resident.request
            claim = Claim(resident.tokens, resident.uncomputed_tokens, is_migration=True)
            hands_over = resident.hands_over and to.unit.side == "prefill"
            self.book(gateway, request, claim, to, source, resident.attempt, reason, hands_over)

    def recall(self, resident: Resident, source: InstanceView, reason: Reason) -> None:
        if resident.gateway in self._fleet.reach:
            source.departing.add(resident.attempt)
            source.refresh()
            recall = Recall(resident.request, resident.attempt, reason)
            self.actions.append(Send(resident.gateway, recall))

    def revoke(self, resident: Resident, holder: InstanceView, now: float) -> None:
        if resident.attempt not in holder.resting:
            holder.resting[resident.attempt] = now + _REVOKE_AGAIN_S
            self.actions.append(Send(resident.gateway, Revoke(resident.request, resident.attempt)))

    def on_counted(self, attempts: list[int]) -> None:
        for attempt in attempts:
            if attempt in self._open and self._open[attempt].deadline is not None:
                del self._open[attempt]

    def on_settled(self, attempt: int, started: bool, now: float) -> None:
        if not (booking := self._open.get(attempt)):
            return
        if started and attempt in booking.to.booked:
            booking.deadline = now + _COUNT_WAIT_S
            return
        self._unbook(attempt)
        if not started and booking.source and booking.replaces is not None:
            booking.source.departing.discard(booking.replaces)
            booking.source.resting[booking.replaces] = now + _REST_S
            booking.source.refresh()

    def on_closed(self, peer: str, now: float) -> None:
        for attempt, booking in list(self._open.items()):
            if peer in (booking.gateway, booking.to.id):
                self.on_settled(attempt, False, now)

    def tick(self, now: float) -> None:
        for attempt, booking in list(self._open.items()):
            if booking.deadline is not None and now >= booking.deadline:
                self._unbook(attempt)
        for instance in self._fleet.instances.values():
            if instance.resting:
                instance.resting = {a: end for a, end in instance.resting.items() if end > now}

    def _unbook(self, attempt: int) -> None:
        instance = self._open.pop(attempt).to
        if instance.booked.pop(attempt, None) is not None:
            instance.refresh()

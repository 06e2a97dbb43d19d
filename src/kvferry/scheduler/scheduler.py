"""The scheduler's role: keep the view true, ask the policy, and book what it decides.

All of its state is soft. A new scheduler rebuilds it from what its peers say on connecting.
"""

from dataclasses import dataclass
from itertools import count

from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import (
    CannotMigrate,
    Capacity,
    Closed,
    Hello,
    Load,
    Message,
    Migrate,
    Place,
    Reach,
    Reason,
    Recall,
    Reject,
    Resident,
    Settled,
    Submit,
    Withdraw,
)
from kvferry.protocol.roles import Action, Send
from kvferry.scheduler.policy import Evict, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import UNSEATED, Claim, Cluster, InstanceView

_COUNT_WAIT_S = 5.0
"""How long a booking outlives a `Run` that its instance never got."""
_REST_S = 1.0


class Drained(Action, frozen=True):
    """A draining instance is empty, and may be stopped."""

    instance: str


@dataclass
class _Booking:
    gateway: str
    to: InstanceView
    source: InstanceView | None
    replaces: int | None
    deadline: float | None = None  # set once settled; until then the gateway's link is the limit


class Scheduler:
    def __init__(self, settings: SchedulerSettings, policy: Policy, first_attempt: int) -> None:
        """`first_attempt` must be far from the ids that any earlier scheduler gave out."""
        self.cluster = Cluster()
        self.bookings: dict[int, _Booking] = {}
        self._settings = settings
        self._policy = policy
        self._attempts = count(first_attempt)
        self._capacities: dict[str, Capacity] = {}
        self._drain_deadlines: dict[str, float] = {}
        self._suspects: dict[str, Queued] = {}
        self._actions: list[Action] = []

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Load():
                self._on_load(sender, message)
            case Submit():
                self._on_submit(sender, message, now)
                return self._flush()
            case Settled(attempt, started) if attempt in self.bookings:
                self._on_settled(attempt, started, now)
                return self._flush()
            case Withdraw(request):
                self._dequeue(request)
            case Migrate():
                self._on_migrate(sender, message)
            case Reach(instances):
                self.cluster.reach[sender] = instances
            case Hello(instance=info) if info:
                self._capacities[sender] = info.capacity
            case Closed():
                self._on_closed(sender, now)
        self._place(now)
        return self._flush()

    def drain(self, instance: str, now: float) -> list[Action]:
        """Move everything off `instance`, and say `Drained` when that is done."""
        deadline = self._drain_deadlines.setdefault(instance, now + self._settings.drain_timeout_s)
        if view := self.cluster.instances.get(instance):
            view.drain_deadline = deadline
        return self.tick(now)

    def tick(self, now: float) -> list[Action]:
        for attempt, booking in list(self.bookings.items()):
            if booking.deadline is not None and now >= booking.deadline:
                self._unbook(attempt)
        for instance in self.cluster.instances.values():
            if instance.resting:
                instance.resting = {a: end for a, end in instance.resting.items() if end > now}
            if not instance.is_open:
                self._evacuate(instance, now)
        self._isolate_suspects()
        self._place(now)
        for decision in self._policy.rebalance(self.cluster, now):
            match decision:
                case Move(resident, source, to) if _is_free_to_move(resident, source, to):
                    self._migrate(resident, source, to, Reason.BALANCE)
                case Evict(resident, source):
                    self._recall(resident, source, Reason.PREEMPT)
        return self._flush()

    def _on_load(self, sender: str, load: Load) -> None:
        instance = self.cluster.instances.get(sender)
        if not instance:
            instance = self.cluster.add(sender, self._capacities[sender])
            instance.drain_deadline = self._drain_deadlines.get(sender)
        instance.take_report(load)
        for attempt in load.counted:
            if attempt in self.bookings and self.bookings[attempt].deadline is not None:
                del self.bookings[attempt]

    def _on_submit(self, gateway: str, submit: Submit, now: float) -> None:
        queued, cluster = Queued.of(submit, gateway, now), self.cluster
        instances, limit = cluster.instances.values(), self._settings.max_queued
        if instances and not any(instance.holds(queued.tokens) for instance in instances):
            why = f"It has {queued.tokens} tokens, more than an instance holds (--kv-blocks)."
            self._reject(queued, Failure("too_long", why))
            return
        # Under a policy whose requests stay, the queue forms on the instances.
        is_full = cluster.totals.waiting >= max(1, limit)
        if submit.returning or not is_full:
            cluster.queue.add(queued)
            if queued.alone:
                self._suspects[queued.request] = queued
            self._place(now)
            is_full = queued.request in cluster.queue and len(cluster.queue) > limit
        if is_full and not submit.returning:
            why = f"The queue is full, at {limit} requests (--max-queued)."
            self._reject(queued, Failure("queue_full", why))

    def _on_settled(self, attempt: int, started: bool, now: float) -> None:
        booking = self.bookings[attempt]
        if started and attempt in booking.to.booked:
            booking.deadline = now + _COUNT_WAIT_S
            return
        self._unbook(attempt)
        if not started and booking.source and booking.replaces is not None:
            booking.source.departing.discard(booking.replaces)
            booking.source.resting[booking.replaces] = now + _REST_S
            booking.source.refresh()

    def _on_migrate(self, gateway: str, ask: Migrate) -> None:
        instances = self.cluster.instances
        source = instances.get(ask.source)
        to = instances.get(ask.to) if ask.to else None
        if not source:
            why = f"its instance, {ask.source}, isn't reporting"
        elif not ask.to:
            to = self.cluster.roomiest(gateway, ask.tokens, source)
            why = "" if to else "no other instance is ready and has room for it"
        elif to is source:
            why = f"it already runs on {ask.to}"
        elif not to or to not in self.cluster.open_to(gateway):
            why = f"{ask.to} isn't an instance that is ready"
        else:
            why = "" if to.fits(ask.tokens) else f"{ask.to} has no room for it"
        if why or not to:
            self._actions.append(Send(gateway, CannotMigrate(ask.request, why)))
        else:
            claim = Claim(ask.tokens, 1, is_migration=True)
            self._book(gateway, ask.request, claim, to, source, ask.attempt, Reason.MANUAL)

    def _on_closed(self, peer: str, now: float) -> None:
        self._capacities.pop(peer, None)
        self.cluster.remove(peer)
        for attempt, booking in list(self.bookings.items()):
            if peer in (booking.gateway, booking.to.id):
                self._on_settled(attempt, False, now)
        if self.cluster.reach.pop(peer, None) is None:
            return
        for request in self.cluster.queue.of_gateway(peer):
            self._dequeue(request)
        for instance in self.cluster.instances.values():
            # A `Recall` may have been lost with the link.
            instance.departing -= {r.attempt for r in instance.load.residents if r.gateway == peer}
            instance.refresh()

    def _place(self, now: float) -> None:
        if self.cluster.queue:
            for assign in self._policy.place(self.cluster, now):
                self._dispatch(assign.queued, assign.to)

    def _isolate_suspects(self) -> None:
        """Give each suspect an instance to itself, until it has produced a token."""
        for instance in self.cluster.instances.values():
            if not (request := instance.set_aside_for):
                continue
            if request in self._suspects and instance.drain_deadline is None:
                if instance.is_empty:
                    self._dispatch(self._suspects[request], instance)
            elif not instance.booked and not any(r.alone for r in instance.load.residents):
                instance.set_aside_for = None
        for request, queued in self._suspects.items():
            has_one = any(i.set_aside_for == request for i in self.cluster.instances.values())
            if not has_one and (candidates := self.cluster.open_to(queued.gateway)):
                min(candidates, key=lambda instance: instance.requests).set_aside_for = request

    def _evacuate(self, source: InstanceView, now: float) -> None:
        deadline = source.drain_deadline
        reason = Reason.BALANCE if deadline is None else Reason.DRAIN
        for resident in source.movable():
            if resident.alone and deadline is None:
                continue
            if resident.phase in UNSEATED or (deadline is not None and now >= deadline):
                self._recall(resident, source, reason)
            elif to := self.cluster.roomiest(resident.gateway, resident.tokens, source):
                self._migrate(resident, source, to, reason)
        if source.is_empty and self._drain_deadlines.pop(source.id, None) is not None:
            self._actions.append(Drained(source.id))

    def _dispatch(self, queued: Queued, to: InstanceView) -> None:
        self._dequeue(queued.request)
        claim = Claim(to.unshared_tokens(queued), queued.tokens - to.cached_tokens(queued))
        self._book(queued.gateway, queued.request, claim, to)

    def _migrate(
        self, resident: Resident, source: InstanceView, to: InstanceView, reason: Reason
    ) -> None:
        if resident.gateway in self.cluster.reach:
            gateway, request = resident.gateway, resident.request
            claim = Claim(resident.tokens, resident.uncomputed_tokens, is_migration=True)
            self._book(gateway, request, claim, to, source, resident.attempt, reason)

    def _recall(self, resident: Resident, source: InstanceView, reason: Reason) -> None:
        if resident.gateway in self.cluster.reach:
            source.departing.add(resident.attempt)
            source.refresh()
            recall = Recall(resident.request, resident.attempt, reason)
            self._actions.append(Send(resident.gateway, recall))

    def _book(
        self,
        gateway: str,
        request: str,
        claim: Claim,
        to: InstanceView,
        source: InstanceView | None = None,
        replaces: int | None = None,
        reason: Reason = Reason.DISPATCH,
    ) -> None:
        attempt = next(self._attempts)
        self.bookings[attempt] = _Booking(gateway, to, source, replaces)
        to.booked[attempt] = claim
        to.refresh()
        if source and replaces is not None:
            source.departing.add(replaces)
            source.refresh()
        place = Place(request, attempt, to.id, self._policy.stays, replaces, reason)
        self._actions.append(Send(gateway, place))

    def _unbook(self, attempt: int) -> None:
        instance = self.bookings.pop(attempt).to
        if instance.booked.pop(attempt, None) is not None:
            instance.refresh()

    def _reject(self, queued: Queued, failure: Failure) -> None:
        self._dequeue(queued.request)
        self._actions.append(Send(queued.gateway, Reject(queued.request, failure)))

    def _dequeue(self, request: str) -> None:
        self.cluster.queue.remove(request)
        self._suspects.pop(request, None)

    def _flush(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions


def _is_free_to_move(resident: Resident, source: InstanceView, to: InstanceView) -> bool:
    """Recomputing a request costs as much as the preemption that moving it might prevent."""
    has_no_blocks = resident.phase in UNSEATED
    return has_no_blocks or (source.capacity.moves_blocks and to.capacity.moves_blocks)

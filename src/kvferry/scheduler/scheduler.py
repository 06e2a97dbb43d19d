"""One pool's state machine: it tracks the pool's instances, and has its parts decide.

All of its state is soft. A new scheduler rebuilds it from what its peers say on connecting.
"""

from collections.abc import Callable
from dataclasses import replace

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.errors import TOO_LONG, Failure, counted
from kvferry.protocol.messages import (
    CannotMigrate,
    Closed,
    ConnectedTo,
    Hello,
    Load,
    Message,
    Migrate,
    PlaceAck,
    PrefixExported,
    Reject,
    Submit,
    Withdraw,
)
from kvferry.protocol.types import InstanceInfo, Phase, Reason
from kvferry.scheduler.cache.prefix_fetches import PrefixFetches
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.drain import Drainer
from kvferry.scheduler.placement import Placement
from kvferry.scheduler.policies.base import Assign, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.slow.ejector import Ejector
from kvferry.scheduler.view import Demand


class Scheduler:
    def __init__(
        self,
        settings: SchedulerSettings,
        policy: Policy,
        first_attempt: int,
        is_leading: Callable[[], bool] = lambda: True,
    ) -> None:
        """`first_attempt` must be far from the ids that any earlier scheduler gave out."""
        self.state = ClusterState(settings.disaggregate != "off", is_leading)
        self.reservations = Reservations(self.state, policy, first_attempt)
        self.fetches = PrefixFetches(self.reservations)
        self.placement = Placement(self.state, self.reservations, self.fetches, policy, settings)
        self.drainer = Drainer(self.state, self.reservations, self.fetches, settings)
        self.ejector = Ejector(self.state, self.reservations, settings.slow_factor)
        self._settings = settings
        self._registered: dict[str, InstanceInfo] = {}
        self._suspects: dict[str, Queued] = {}

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Load():
                self._on_load(sender, message, now)
            case Submit():
                self._on_submit(sender, message, now)
                return self._flush()
            case PlaceAck(attempt, started):
                self.reservations.on_ack(attempt, started, now)
                return self._flush()
            case Withdraw(request):
                self._dequeue(request)
                return self._flush()  # Thousands may come at once, so placing waits for the tick.
            case PrefixExported():
                self.fetches.on_exported(message, now)
            case Migrate():
                self._on_migrate(sender, message)
            case ConnectedTo(instances):
                self.state.reach[sender] = instances
            case Hello(instance=info) if info:
                self._registered[sender] = info
            case Closed():
                self._on_closed(sender, now)
        self.placement.place(now)
        return self._flush()

    def reject_queued(self, failure: Failure, *, spares_streams: bool) -> None:
        for queued in [one for cluster in self.state.clusters.values() for one in cluster.queue]:
            if not (spares_streams and queued.has_output):
                self._reject(queued, failure)

    def tick(self, now: float) -> list[Action]:
        self.reservations.tick(now)
        self.fetches.tick()
        self.drainer.tick(now)
        self._quarantine_suspects(now)
        self.placement.place(now)
        for assign in self.ejector.tick(now):
            self.placement.dispatch(assign, now)
        self.placement.rebalance(now, may_migrate=not self.drainer.is_failing_over)
        return self._flush()

    def _on_load(self, sender: str, load: Load, now: float) -> None:
        if not (instance := self.state.instances.get(sender)):
            instance = self.state.add(sender, self._registered[sender])
            self.drainer.mark(instance)
        instance.take_report(load, now)
        if load.steps:
            self.ejector.on_steps(instance, load.steps, now)
        self.reservations.on_seen(load.seen_attempts)
        if instance.fetching:
            self.fetches.settle(instance)
            self.drainer.move_prefixes(now)

    def _on_submit(self, gateway: str, submit: Submit, now: float) -> None:
        queued, state = Queued.of(submit, gateway, now), self.state
        if not submit.already_accepted:
            earlier = state.turn_gaps.note_turn(queued.prefix_checkpoints, now)
            queued = replace(queued, earlier_tokens=earlier) if earlier else queued
        instances, limit = state.instances.values(), self._settings.max_queued
        if instances and not any(instance.can_ever_fit(queued.tokens) for instance in instances):
            why = TOO_LONG.format(max(instance.capacity.longest for instance in instances))
            why += f". It has {queued.tokens} tokens, more than an instance holds (--kv-blocks)."
            self._reject(queued, Failure("too_long", why))
            return
        why = f"The queue is full, at {counted(limit, 'request')} (--max-queued)."
        full = Failure("queue_full", why)
        # Under a policy whose requests stay, the queue forms on the instances.
        is_full = state.waiting >= max(1, limit) and not submit.already_accepted
        if is_full and not self._shed_from_instance(queued, full):
            self._reject(queued, full)
            return
        self._dequeue(queued.request)
        if shares := self.placement.shares:
            shares.lift(queued.tenant)
        (queue := state.cluster_for(queued).queue).add(queued)
        if queued.alone:
            self._suspects[queued.request] = queued
        elif trial := self.ejector.trial_for(queued, now):
            self.placement.dispatch(trial, now)
        self.placement.place(now)
        if queued.request in queue and state.queued > limit and not submit.already_accepted:
            self._reject(queue.to_shed(queued), full)

    def _shed_from_instance(self, newcomer: Queued, failure: Failure) -> bool:
        """The least urgent and youngest that waits, if the newcomer is more urgent."""
        waiting = [
            (resident, instance)
            for instance in self.state.instances.values()
            for resident in instance.movable()
            if resident.priority > newcomer.priority and resident.phase is Phase.WAITING
        ]
        if waiting:
            resident, instance = max(waiting, key=lambda one: (one[0].priority, -one[0].age_s))
            instance.departing.add(resident.attempt)
            self.reservations.actions.append(
                Send(resident.gateway, Reject(resident.request, failure))
            )
        return bool(waiting)

    def _on_migrate(self, gateway: str, ask: Migrate) -> None:
        instances = self.state.instances
        source = instances.get(ask.source)
        to = instances.get(ask.to) if ask.to else None
        if not source:
            why = f"its instance, {ask.source}, isn't reporting"
        elif not ask.to:
            to = next(self.state.destinations(gateway, ask.tokens, source), None)
            why = "" if to else "no other instance is ready and has room for it"
        elif to is source:
            why = f"it already runs on {ask.to}"
        elif not to or to not in self.state.healthy(gateway) or to.quarantined_for:
            why = f"{ask.to} isn't an instance that is ready"
        else:
            why = "" if to.fits(ask.tokens) else f"{ask.to} has no room for it"
        if why or not to:
            self.reservations.actions.append(Send(gateway, CannotMigrate(ask.request, why)))
        else:
            demand = Demand(ask.tokens, 1, is_migration=True)
            self.reservations.reserve(
                gateway, ask.request, demand, to, source, ask.attempt, Reason.MANUAL
            )

    def _on_closed(self, peer: str, now: float) -> None:
        self._registered.pop(peer, None)
        self.ejector.on_closed(peer)
        self.state.remove(peer)
        self.reservations.on_closed(peer, now)
        self.fetches.on_closed(peer)
        if self.state.reach.pop(peer, None) is None:
            return
        for cluster in self.state.clusters.values():
            for request in cluster.queue.of_gateway(peer):
                self._dequeue(request)
        for instance in self.state.instances.values():
            # A `Requeue` may have been lost with the link.
            instance.departing -= {r.attempt for r in instance.load.residents if r.gateway == peer}
            instance.refresh()

    def _quarantine_suspects(self, now: float) -> None:
        """Give each suspect an instance to itself until it is cleared, but keep half for others."""
        instances = self.state.instances.values()
        for instance in instances:
            if not (request := instance.quarantined_for):
                continue
            if request in self._suspects and instance.is_healthy:
                if instance.is_empty:
                    self.placement.assign(Assign(self._suspects.pop(request), instance), now)
            elif not instance.reserved and not any(r.alone for r in instance.load.residents):
                instance.quarantined_for = None
        served = {instance.quarantined_for for instance in instances} - {None}
        for request, queued in self._suspects.items():
            if len(served) >= max(1, len(instances) // 2):
                break
            free = [i for i in self.state.healthy(queued.gateway) if not i.quarantined_for]
            if free and request not in served:
                min(free, key=lambda instance: instance.requests).quarantined_for = request
                served.add(request)

    def _reject(self, queued: Queued, failure: Failure) -> None:
        self._dequeue(queued.request)
        self.reservations.actions.append(Send(queued.gateway, Reject(queued.request, failure)))

    def _dequeue(self, request: str) -> None:
        self.state.dequeue(request)
        self._suspects.pop(request, None)

    def _flush(self) -> list[Action]:
        actions, self.reservations.actions = self.reservations.actions, []
        return actions

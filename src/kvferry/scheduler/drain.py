"""Emptying instances: for a drain, for a failover, and for a request that has to run alone."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from operator import attrgetter

from kvferry.protocol.actions import Action
from kvferry.protocol.types import Phase, Reason, Resident
from kvferry.scheduler.cache.instance_cache import PrefixView
from kvferry.scheduler.cache.prefix_fetches import PrefixFetches
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import NOT_ADMITTED, Departure, InstanceView

_CANDIDATES = 16
_MOVE_TRIES = 2
_IN_FLIGHT_S = 2.0
"""A gateway that chose a version just before it was superseded may take this long to submit."""


class ReportEmptied(Action, frozen=True):
    """An instance that is leaving has nothing left, and may be stopped."""

    instance: str


class Drainer:
    def __init__(
        self,
        state: ClusterState,
        reservations: Reservations,
        fetches: PrefixFetches,
        settings: SchedulerSettings,
    ) -> None:
        self.is_failing_over = False
        self.is_superseded = False
        """All of the pool is leaving, and another version of its model takes the new requests."""
        self._state = state
        self._reservations = reservations
        self._fetches = fetches
        self._settings = settings
        self._departures: dict[str, Departure] = {}
        self._emptied: set[str] = set()
        self._taken = Counter[str]()
        """How many requests each unit has been sent, of the failovers under way."""
        self._finishing: list[InstanceView] = []
        """The last unit of a superseded pool. It serves on as if it weren't leaving."""
        self._idle_since = math.inf

    @property
    def has_staying_instance(self) -> bool:
        instances = self._state.instances.values()
        return any(i.is_whole and i.id not in self._departures for i in instances)

    def order(
        self, leaving: Mapping[str, Reason], grace_s: Mapping[str, float], now: float
    ) -> None:
        """These are all that are leaving. One that already was keeps its deadline."""
        known, self._departures, self._emptied = self._departures, {}, set()
        for id, reason in leaving.items():
            if not (departure := known.get(id)) or departure.reason is not reason:
                limit_s = grace_s.get(id, self._settings.time_to_leave_s(reason))
                departure = Departure(reason, now + limit_s)
            self._departures[id] = departure
        for instance in self._state.instances.values():
            self.mark(instance)

    def mark(self, instance: InstanceView) -> None:
        instance.departure = self._departures.get(instance.id)

    def tick(self, now: float) -> None:
        self._keep_last_unit(now)
        sources = [i for i in self._state.instances.values() if i.departure or i.quarantined_for]
        self.is_failing_over = any(_is_failing_over(i) and not i.is_empty for i in sources)
        if not self.is_failing_over:
            self._taken.clear()
        for source in sorted(sources, key=_is_failing_over, reverse=True):
            for resident in source.residents if source.departure else ():
                if resident.phase is Phase.ARRIVING:
                    self._reservations.drop_lease(resident, source, now)
            for resident in source.movable():
                self._move(resident, source, now)
        self.move_prefixes(now)
        for source in sources if self._state.is_leading() else ():
            if _may_stop(source, now) and source.id not in self._emptied:
                self._emptied.add(source.id)
                self._reservations.actions.append(ReportEmptied(source.id))

    def move_prefixes(self, now: float) -> None:
        """Hand on the idle prefixes of drained instances, the most recently used first."""
        for id in self._departures if self._state.is_leading() else ():
            source = self._state.instances.get(id)
            # Running requests have the link first.
            if source and _has_time_left(source, now) and not source.departing and source.can_serve:
                self._move_prefixes(source, now)

    def _keep_last_unit(self, now: float) -> None:
        """No other pool could finish this one's requests, so the unit with the most time does."""
        for instance in self._finishing:
            self.mark(instance)
        self._finishing, instances = [], self._state.instances.values()
        is_idle = instances and not self._state.queued and all(i.is_empty for i in instances)
        self._idle_since = (
            min(self._idle_since, now) if is_idle and self.is_superseded else math.inf
        )
        if not self.is_superseded or now > self._idle_since + _IN_FLIGHT_S:
            return
        able = [
            (i.departure.deadline, i.id, i)
            for i in instances
            if i.departure and i.is_whole and _has_time_left(i, now)
        ]
        if able:
            self._finishing = list(self._state.ranks_with(max(able)[-1]))
        for instance in self._finishing:
            instance.departure = None

    def _move_prefixes(self, source: InstanceView, now: float) -> None:
        left = (prefix for prefix in source.cache.idle.values() if prefix.moves_tried < _MOVE_TRIES)
        for prefix in sorted(left, key=attrgetter("idle_since"), reverse=True):
            if not source.can_serve:
                return
            if not self._fetches.is_moving(prefix) and (to := self._new_holder(prefix, source)):
                self._fetches.move(prefix, source, to, now)

    def _new_holder(self, prefix: PrefixView, source: InstanceView) -> InstanceView | None:
        """One where it evicts only prefixes that have been idle for longer."""
        if self.is_superseded:  # No next turn would come for it.
            return None
        peers = (i for i in source.cluster.open() if i.capacity.moves_blocks)
        able = (i for i in islice(peers, _CANDIDATES) if i.fits(prefix.tokens + 1, i.requests))
        spare = {instance: instance.spare_tokens(prefix.idle_since) for instance in able}
        to = max(spare, key=spare.__getitem__, default=None)
        return to if to and spare[to] >= prefix.own_tokens else None

    def _move(self, resident: Resident, source: InstanceView, now: float) -> None:
        departure = source.departure
        if resident.alone and not departure:
            return
        reason = departure.reason if departure else Reason.BALANCE
        has_no_kv = resident.phase in NOT_ADMITTED and resident.uncomputed_tokens == resident.tokens
        is_late = departure is not None and now >= departure.deadline
        if not is_late and (to := self._destination(resident, source)):
            self._reservations.migrate(resident, source, to, reason)
        elif is_late or has_no_kv or self._has_no_healthy_peer(source, resident.gateway):
            self._reservations.requeue(resident, source, reason)

    def _destination(self, resident: Resident, source: InstanceView) -> InstanceView | None:
        destinations = self._state.destinations(resident.gateway, resident.tokens, source)
        if not _is_failing_over(source):
            return next(destinations, None)
        pd_role, taken = source.unit.pd_role, self._taken
        if to := min(
            destinations, key=lambda i: (i.unit.pd_role != pd_role, taken[i.unit.id]), default=None
        ):
            taken[to.unit.id] += 1
        return to

    def _has_no_healthy_peer(self, source: InstanceView, gateway: str) -> bool:
        """With no healthy unit to wait for, the sooner this one restarts the better."""
        return _is_failing_over(source) and not any(self._state.healthy(gateway))


def _has_time_left(source: InstanceView, now: float) -> bool:
    departure = source.departure
    return bool(departure and departure.reason is Reason.DRAIN and now < departure.deadline)


def _may_stop(source: InstanceView, now: float) -> bool:
    is_awaited = source.serving and _has_time_left(source, now)
    return bool(source.departure) and source.is_empty and not is_awaited


def _is_failing_over(instance: InstanceView) -> bool:
    return instance.departure is not None and instance.departure.reason is Reason.FAILOVER

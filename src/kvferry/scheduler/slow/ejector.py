"""Closes a slow instance's unit to requests, and opens it again when it has recovered.

A unit that has looked slow for long enough is first *in doubt*. It gets no new requests, so its
peers get work to compare with. Once they prove to be several times as fast, it is *slow*.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from kvferry.protocol.actions import Action
from kvferry.protocol.control import SpeedChanged
from kvferry.protocol.costs import StepTimes
from kvferry.protocol.types import PdRole, Reason
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.policies.base import Assign
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.slow.evidence import Evidence, Peers, PeerSteps
from kvferry.scheduler.view import Cluster, InstanceView

_CHECK_S = 0.5
_DOUBT_S = 30.0
"""A doubt that nothing has settled by then is dropped."""
_FIRST_TRIAL_S, _LAST_TRIAL_S = 10.0, 60.0
"""The wait for a trial request doubles from the one to the other."""
_TRIAL_TOKENS = 128
"""A trial's prompt is at most this long, and twice as long for each second that none comes."""
_NORMAL_REPORTS = 3
_OVERFLOW_S = 10.0
"""A request that has found no room for this long is better off on a slow instance."""
_SPARE_TOKENS = 32
_CANDIDATES = 8
_LOOKED_AT = 64


class ReportSpeed(Action, frozen=True):
    change: SpeedChanged


@dataclass
class _Ejection:
    instance: InstanceView
    """The rank that looked slow."""
    due_at: float
    """When the doubt is dropped, or when the next trial may begin."""
    is_slow: bool = False
    wait_s: float = _FIRST_TRIAL_S
    trial: str | None = None
    normal_reports: int = 0


class Ejector:
    def __init__(self, state: ClusterState, reservations: Reservations, factor: float) -> None:
        self._state = state
        self._reservations = reservations
        self._factor = factor
        self._peers = defaultdict[PdRole, Peers](lambda: {False: PeerSteps(), True: PeerSteps()})
        self._evidence: dict[str, Evidence] = {}
        self._ejections: dict[str, _Ejection] = {}
        """By unit."""
        self._candidates: dict[str, InstanceView] = {}
        self._check_at = 0.0

    @property
    def slow_instances(self) -> list[str]:
        slow = (one.instance for one in self._ejections.values() if one.is_slow)
        return [rank.id for instance in slow for rank in self._state.ranks_with(instance)]

    def on_steps(self, instance: InstanceView, report: list[StepTimes], now: float) -> None:
        if not self._factor:
            return
        unit, peers = _unit_of(instance), self._peers[instance.unit.pd_role]
        report = [_with_others(times, instance.load.external_requests) for times in report]
        if not (evidence := self._evidence.get(instance.id)):
            evidence = self._evidence[instance.id] = Evidence(unit, self._factor)
        if (ejection := self._ejections.get(unit)) and ejection.is_slow:
            if instance is ejection.instance:
                is_normal = all(evidence.is_normal(one, peers, instance.costs) for one in report)
                self._on_trial_result(ejection, is_normal, now)
            return
        ranks = [self._evidence.get(rank.id) for rank in self._state.ranks_with(instance)]
        evidence.add(report, peers, [rank for rank in ranks if rank], now)
        instance.is_outlier = evidence.is_beyond_bound
        for times in report:
            peers[times.has_prefill].add(unit, times, now)
        if evidence.is_enough and not ejection:
            self._candidates[instance.id] = instance

    def on_closed(self, id: str) -> None:
        """Call it while the instance is still known."""
        self._evidence.pop(id, None)
        self._candidates.pop(id, None)
        if instance := self._state.instances.get(id):
            self._forget_steps(instance)
            if ejection := self._ejections.get(_unit_of(instance)):
                self._reopen(ejection)

    def trial_for(self, queued: Queued, now: float) -> Assign | None:
        """Where a request that has just come should go, to see if an instance has recovered."""
        if not self._ejections or queued.priority < 0 or queued.has_output:
            return None
        for ejection in self._ejections.values():
            to, late_s = ejection.instance, now - ejection.due_at
            is_due = ejection.is_slow and late_s >= 0 and to.is_empty
            is_short = is_due and queued.tokens <= _TRIAL_TOKENS * 2 ** min(late_s, 20)
            if is_short and _may_take(to, queued):
                ejection.trial = queued.request
                return Assign(queued, to)
        return None

    def tick(self, now: float) -> Iterator[Assign]:
        """Yields the queued requests that closed instances should take after all."""
        if now < self._check_at or not (self._ejections or self._candidates):
            return
        self._check_at = now + _CHECK_S
        self._keep_to_minority(now)
        doubts = [ejection for ejection in self._ejections.values() if not ejection.is_slow]
        for ejection in doubts:
            self._settle_doubt(ejection, now)
        for cluster in {ejection.instance.cluster for ejection in doubts if ejection.is_slow}:
            cluster.blend_costs_again()
        for ejection in self._ejections.values():
            if ejection.is_slow:
                self._empty(ejection)
            for rank in self._state.ranks_with(ejection.instance):
                yield from _overflow(rank, now)

    def _keep_to_minority(self, now: float) -> None:
        """Close as many as leaves most of each P/D role open, the earliest first."""
        healthy = Counter(one.cluster for one in self._state.instances.values() if one.is_healthy)
        closed = Counter[Cluster]()
        earlier = [ejection.instance for ejection in self._ejections.values()]
        candidates, self._candidates = self._candidates, {}
        for unit, instance in {
            _unit_of(one): one for one in (*earlier, *candidates.values())
        }.items():
            ranks, cluster = self._state.ranks_with(instance), instance.cluster
            count = closed[cluster] + sum(rank.is_healthy for rank in ranks)
            if 2 * count < healthy[cluster]:
                closed[cluster] = count
                self._ejections.setdefault(unit, _Ejection(instance, now + _DOUBT_S))
                for rank in ranks:
                    rank.is_ejected = True
            elif ejection := self._ejections.get(unit):
                self._reopen(ejection, "too few others are left to do without it")

    def _settle_doubt(self, ejection: _Ejection, now: float) -> None:
        instance = ejection.instance
        evidence, peers = self._evidence[instance.id], self._peers[instance.unit.pd_role]
        if (slowdown := evidence.slowdown(peers, now)) >= self._factor:
            ejection.is_slow, ejection.due_at = True, now + ejection.wait_s
            self._forget_steps(instance)
            whose = "its" if instance.unit.size == 1 else f"{instance.id}'s"
            why = f"{whose} steps take at least {slowdown:.1f} times as long as its peers'"
            self._report(instance, why, is_slow=True)
        elif now >= ejection.due_at or evidence.is_refuted(peers, now):
            self._reopen(ejection)
        else:
            self._even_out(instance)

    def _on_trial_result(self, ejection: _Ejection, is_normal: bool, now: float) -> None:
        if is_normal:
            ejection.normal_reports += 1
            ejection.due_at = min(ejection.due_at, now)
            if ejection.normal_reports >= _NORMAL_REPORTS:
                self._reopen(ejection, "its steps are fast enough again")
            return
        if ejection.trial:
            ejection.wait_s = min(2 * ejection.wait_s, _LAST_TRIAL_S)
        ejection.trial, ejection.normal_reports, ejection.due_at = None, 0, now + ejection.wait_s
        self._empty(ejection)

    def _reopen(self, ejection: _Ejection, why: str | None = None) -> None:
        del self._ejections[_unit_of(ejection.instance)]
        for rank in self._state.ranks_with(ejection.instance):
            rank.is_ejected = rank.is_outlier = False
            if evidence := self._evidence.get(rank.id):
                evidence.clear()
        if ejection.is_slow and why:
            self._report(ejection.instance, why, is_slow=False)

    def _empty(self, ejection: _Ejection) -> None:
        for source in self._state.ranks_with(ejection.instance):
            for resident in source.movable():
                if resident.request == ejection.trial or resident.alone:
                    continue
                if to := _with_room(source.cluster, resident.gateway, resident.tokens):
                    self._reservations.migrate(resident, source, to, Reason.SLOW)

    def _even_out(self, source: InstanceView) -> None:
        """Move one request, so that the batches that are compared become more alike."""
        for resident in source.movable()[-1:]:
            to = _with_room(source.cluster, resident.gateway, resident.tokens)
            if to and source.requests - len(source.departing) > to.requests + 1:
                self._reservations.migrate(resident, source, to, Reason.BALANCE)

    def _forget_steps(self, instance: InstanceView) -> None:
        for steps in self._peers[instance.unit.pd_role].values():
            steps.forget(_unit_of(instance))

    def _report(self, instance: InstanceView, why: str, *, is_slow: bool) -> None:
        for rank in self._state.ranks_with(instance):
            self._reservations.actions.append(ReportSpeed(SpeedChanged(rank.id, is_slow, why)))


def _unit_of(instance: InstanceView) -> str:
    return instance.unit.id if instance.unit.size > 1 else instance.id


def _with_others(times: StepTimes, external_requests: int) -> StepTimes:
    """Other clients of the same engine add to its work."""
    if not external_requests:
        return times
    scale = 1 + external_requests / (1 if times.has_prefill else times.tokens)
    return replace(times, tokens=scale * times.tokens, context_tokens=scale * times.context_tokens)


def _fits(instance: InstanceView, tokens: int) -> bool:
    """With blocks left to grow into, as a preemption would be worse than staying."""
    return instance.fits(tokens, instance.requests * _SPARE_TOKENS / instance.capacity.block_size)


def _with_room(cluster: Cluster, gateway: str, tokens: int) -> InstanceView | None:
    emptiest = islice(cluster.with_free_slots(gateway), _CANDIDATES)
    return next((one for one in emptiest if _fits(one, tokens)), None)


def _may_take(to: InstanceView, queued: Queued) -> bool:
    is_free = to.is_healthy and not to.quarantined_for
    is_in_reach = to.id in to.cluster.reach.get(queued.gateway, ())
    return is_free and is_in_reach and _fits(to, queued.tokens)


def _overflow(to: InstanceView, now: float) -> Iterator[Assign]:
    """A request that would fit elsewhere is left to the policy, which has a reason to hold it."""
    for queued in list(islice(to.cluster.queue, _LOOKED_AT)):
        if to.prefill_tokens >= to.capacity.max_step_tokens > 0:
            return
        is_wanted = now - queued.submitted_at > _OVERFLOW_S and _may_take(to, queued)
        if is_wanted and not _with_room(to.cluster, queued.gateway, queued.tokens):
            yield Assign(queued, to)

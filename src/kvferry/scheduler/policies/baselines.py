"""Llumnix's policies (Sun et al., OSDI 2024), on the same view and mechanism as ours.

All of them dispatch a request at once, and leave it to wait on its instance.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random

from kvferry.protocol.types import Phase, Resident
from kvferry.scheduler.policies.base import Assign, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import LoadMetric, SchedulerSettings
from kvferry.scheduler.view import NOT_ADMITTED, Cluster, InstanceView

_THRESHOLDS = {"remaining_steps": 3.0, "kv_blocks_ratio": 1.0}


@dataclass(frozen=True, slots=True)
class _Usage:
    available: int
    requests: int
    total: int

    @classmethod
    def of(cls, instance: InstanceView, *, first_waiting_only: bool = False) -> "_Usage":
        available, requests = instance.room, instance.requests
        if first_waiting_only and instance.waiting > 1:
            available += sum(instance.blocks_for(r.tokens) for r in _local_queue(instance)[1:])
            requests -= instance.waiting - 1
        return cls(available, requests, instance.capacity.blocks)

    def load(self, metric: LoadMetric) -> float:
        """Higher is busier, so for `remaining_steps` it is the negative of freeness."""
        if metric == "kv_blocks_ratio":
            return 1 - self.available / self.total
        return -self.available / self.requests if self.requests else -math.inf

    def plus(self, requests: int, blocks: int) -> "_Usage":
        return _Usage(self.available - blocks, self.requests + requests, self.total)


class _Dispatcher(Policy):
    stays = True

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._random = Random(0)
        self._turns = count()

    def place(self, cluster: Cluster, now: float) -> Iterator[Assign]:
        for queued in cluster.queue:
            if able := [
                i for i in cluster.open_to(queued.gateway) if i.can_ever_fit(queued.tokens)
            ]:
                yield Assign(queued, self._choose(queued, able))

    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView:
        # Ties are broken in turn, or the first instance would get every request until one waits.
        turn = next(self._turns) % len(instances)
        ranked = sorted(instances[turn:] + instances[:turn], key=lambda i: self._rank(queued, i))
        return self._random.choice(ranked[: self.settings.topk_random_dispatch])

    @abstractmethod
    def _rank(self, queued: Queued, instance: InstanceView) -> float | tuple[float, ...]:
        """Lower is better."""


class RoundRobin(_Dispatcher):
    def _rank(self, queued: Queued, instance: InstanceView) -> float:
        return 0


class LeastRequests(_Dispatcher):
    def _rank(self, queued: Queued, instance: InstanceView) -> float:
        return instance.requests


class ShortestQueue(_Dispatcher):
    def _rank(self, queued: Queued, instance: InstanceView) -> float:
        return instance.waiting + len(instance.reserved)


class Freeness(_Dispatcher):
    def _rank(self, queued: Queued, instance: InstanceView) -> float:
        return _Usage.of(instance).load(self.settings.dispatch_load_metric)


class CacheAware(_Dispatcher):
    def _rank(self, queued: Queued, instance: InstanceView) -> tuple[float, ...]:
        load = _Usage.of(instance).load(self.settings.dispatch_load_metric)
        cached = instance.cached_tokens(queued)
        return (0, -cached, load) if instance.fits(queued.tokens - cached) else (1, 0, load)


class Llumnix(Freeness):
    def rebalance(self, cluster: Cluster, now: float) -> Iterator[Move]:
        metric, threshold = self.settings.migration_load_metric, self.settings.migrate_out_threshold
        threshold = _THRESHOLDS[metric] if threshold is None else threshold
        limit = -threshold if metric == "remaining_steps" else threshold
        loads = {i: self._usage(i).load(metric) for i in cluster.instances.values() if i.is_open}
        sources, others = list[InstanceView](), list[InstanceView]()
        for instance in sorted(loads, key=loads.__getitem__):
            is_source = loads[instance] > limit or _has_preempted(instance)
            (sources if is_source else others).append(instance)
        for source, to in zip(reversed(sources), others, strict=False):
            if not (source.departing or _is_receiving(to)):  # one at a time, at both ends
                for resident in self._candidates(source):
                    is_in_reach = to.id in cluster.reach.get(resident.gateway, ())
                    if is_in_reach and self._may_move(resident, source, to):
                        yield Move(resident, source, to)

    def _usage(self, instance: InstanceView) -> _Usage:
        return _Usage.of(instance, first_waiting_only=self.settings.enable_defrag)

    def _candidates(self, source: InstanceView) -> list[Resident]:
        movable = source.movable()
        running = [r for r in movable if r.phase is Phase.RUNNING and r.uncomputed_tokens == 1]
        by_length = sorted(running, key=lambda resident: resident.tokens)
        waiting = [r for r in _local_queue(source) if r.phase is Phase.WAITING and r in movable]
        return {
            "sr": by_length[:1],
            "lr": by_length[-1:],
            "lcr": sorted(running, key=lambda resident: resident.age_s)[:1],
            "fcw": waiting[:1],
            "fcwsr": waiting[:1] + by_length[:1],
        }[self.settings.request_migration_policy]

    def _may_move(self, resident: Resident, source: InstanceView, to: InstanceView) -> bool:
        if not to.fits(resident.tokens):
            return False
        if self.settings.pair_migration_policy == "defrag" or not to.requests:
            return True
        metric, blocks = self.settings.migration_load_metric, to.blocks_for(resident.tokens)
        here, there = self._usage(source), self._usage(to)
        gap_after = here.plus(-1, -blocks).load(metric) - there.plus(1, blocks).load(metric)
        return abs(gap_after) < here.load(metric) - there.load(metric)


def _local_queue(instance: InstanceView) -> list[Resident]:
    waiting = (resident for resident in instance.residents if resident.phase in NOT_ADMITTED)
    return sorted(waiting, key=lambda resident: (resident.priority, -resident.age_s))


def _has_preempted(instance: InstanceView) -> bool:
    return bool(instance.waiting) and any(r.phase is Phase.PREEMPTED for r in instance.residents)


def _is_receiving(instance: InstanceView) -> bool:
    return any(demand.is_migration for demand in instance.reserved.values()) or any(
        resident.phase is Phase.ARRIVING for resident in instance.residents
    )

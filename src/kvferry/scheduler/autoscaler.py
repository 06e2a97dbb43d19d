"""How many instances the load will need by the time that a new one could serve."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from kvferry.protocol.types import PdRole
from kvferry.scheduler.cluster_state import ClusterState
from kvferry.scheduler.scaling import InstanceCounts, prefill_units
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.scheduler.view import Cluster, InstanceView

SAMPLE_S = 1.0
"""How often a host asks."""

_QUEUE_WINDOW_S = 10.0
"""Older requests in the queue are a backlog. Only the newer say how fast work is arriving."""
_SHORTEST_DELAY_S = 30.0
_LEVEL_SHARE = 0.5
_TREND_SHARE = 4.0
"""The level and the trend are smoothed over these shares of a start-up."""
_SHORTEST_STARTUP_S = 20.0
_BAND = 0.2
"""A unit goes only if the rest have this much to spare, times the square root of the load. That is
how chance varies it, so chance seldom calls the unit back."""


def loads_of(state: ClusterState, settings: SchedulerSettings, now: float) -> dict[PdRole, float]:
    """How many instances each P/D role's load would fill. Roles that share work count as one."""
    loads = {pd_role: _cluster_load(cluster, now) for pd_role, cluster in state.clusters.items()}
    return loads if settings.disaggregate == "static" else {"mixed": sum(loads.values())}


def _cluster_load(cluster: Cluster, now: float) -> float:
    if not (instances := list(cluster.instances.values())):
        return 0.0
    capacity, totals = instances[0].capacity, cluster.totals
    newest = [queued for queued in cluster.queue if now - queued.arrival < _QUEUE_WINDOW_S]
    typical = totals.taken_tokens / max(1, totals.requests)
    tokens = sum(max(typical, queued.tokens) for queued in newest)
    queue = max(tokens / capacity.longest, len(newest) / capacity.max_sequences)
    in_use = sum(_instance_load(instance) for instance in instances)
    if cluster.queue:  # Whatever they have left is of no use to it.
        in_use = max(in_use, sum(instance.is_healthy for instance in instances))
    return in_use + queue


def _instance_load(instance: InstanceView) -> float:
    """Whichever runs out first: blocks, slots in the batch, or time for prompts."""
    capacity = instance.capacity
    return max(
        instance.is_ejected,  # It counts among the instances, but has nothing to give.
        1 - (instance.room + instance.leaving_blocks) / capacity.blocks,
        instance.requests / capacity.max_sequences,
        min(1.0, instance.prefill_tokens / (capacity.max_step_tokens or math.inf)),
    )


class Scale(NamedTuple):
    instances: int
    reason: str


class _Forecast:
    """Holt's linear smoothing. A falling trend is ignored: leaving takes no time."""

    def __init__(self) -> None:
        self.level = 0.0
        self._trend = 0.0
        self._recent: deque[tuple[float, float]] = deque()

    @property
    def latest(self) -> float:
        return self._recent[-1][1]

    @property
    def peak(self) -> float:
        return max(forecast for _, forecast in self._recent)

    def add(self, load: float, ahead_s: float, kept_s: float, now: float) -> None:
        elapsed_s = now - self._recent[-1][0] if self._recent else SAMPLE_S
        scale_s = max(_SHORTEST_STARTUP_S, ahead_s)
        change = (load - self.level) * -math.expm1(-elapsed_s / (_LEVEL_SHARE * scale_s))
        self.level += change
        weight = -math.expm1(-elapsed_s / (_TREND_SHARE * scale_s))
        self._trend += (change / elapsed_s - self._trend) * weight
        self._recent.append((now, self.level + max(0.0, self._trend) * ahead_s))
        while self._recent[0][0] < now - kept_s:
            self._recent.popleft()


class Autoscaler:
    """It scales out for the forecast at once, and in only for the highest of the recent ones."""

    def __init__(
        self, sizes: InstanceCounts, settings: SizeSettings, scheduling: SchedulerSettings
    ) -> None:
        self._sizes = sizes
        self._settings = settings
        self._scheduling = scheduling
        self._forecasts = defaultdict[PdRole, _Forecast](_Forecast)
        self._instances = 0
        self._grew_at = self._used_at = -math.inf

    def decide(
        self,
        loads: dict[PdRole, float],
        instances: int,
        startup_s: float,
        now: float,
        is_in_use: bool = True,
    ) -> Scale | None:
        """`instances` counts those that are starting, so a unit isn't asked for twice.

        It `is_in_use` if it has had any request since the last sample.
        """
        if is_in_use:
            self._used_at = now
        if instances > self._instances:  # An operator's unit gets the same grace as one of ours.
            self._grew_at = now
        self._instances, forecasts = instances, self._forecasts
        delay_s = self._settings.scale_in_delay_s or max(_SHORTEST_DELAY_S, 3 * startup_s)
        for pd_role, load in loads.items():
            forecasts[pd_role].add(load, startup_s, delay_s, now)

        if not instances and not self._sizes.least:
            return Scale(self._sizes.unit, "a request is waiting") if is_in_use else None
        if not self._sizes.least and now - max(self._used_at, self._grew_at + startup_s) >= delay_s:
            forecasts.clear()
            return Scale(0, f"it has had no request for {delay_s:.0f} s")
        coming = {pd_role: forecast.latest for pd_role, forecast in forecasts.items()}
        if (wanted := self._instances_for(coming)) > instances:
            level, later = sum(f.level for f in forecasts.values()), sum(coming.values())
            return Scale(
                wanted, f"the load fills {level:.1f}, and will fill {later:.1f} once they start"
            )
        peaks = {pd_role: forecast.peak for pd_role, forecast in forecasts.items()}
        wanted = self._instances_for({s: p + _BAND * math.sqrt(p) for s, p in peaks.items()})
        if wanted < instances and now - self._grew_at >= startup_s + delay_s:
            why = f"for {delay_s:.0f} s the load has filled {sum(peaks.values()):.1f} at most"
            return Scale(wanted, why)
        return None

    def _instances_for(self, loads: dict[PdRole, float]) -> int:
        """The fewest that keep each P/D role within the target, split as they would be."""
        size, target = self._sizes.unit, self._settings.target_load
        for units in range(max(1, self._sizes.least // size), self._sizes.most // size):
            prefill = prefill_units(units, self._scheduling)
            have = {"mixed": units, "prefill": prefill, "decode": units - prefill}
            if all(load <= have[pd_role] * size * target for pd_role, load in loads.items()):
                return units * size
        return self._sizes.most

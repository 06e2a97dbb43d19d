"""How many instances the load will need by the time that a new one could serve."""

import math
from collections import deque
from typing import NamedTuple

from kvferry.scheduler.fleet import Fleet
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.scheduler.sizes import Sizes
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


def load_of(fleet: Fleet, settings: SchedulerSettings, now: float) -> float:
    """In instances that it would fill. Unless the sides share work, the busier sets the pace."""
    loads = {cluster: _cluster_load(cluster, now) for cluster in fleet.clusters.values()}
    if settings.disaggregate != "static" or not all(cluster.instances for cluster in loads):
        return sum(loads.values())
    return len(fleet.instances) * max(load / len(c.instances) for c, load in loads.items())


def _cluster_load(cluster: Cluster, now: float) -> float:
    if not (instances := list(cluster.instances.values())):
        return 0.0
    capacity, totals = instances[0].capacity, cluster.totals
    newest = [queued for queued in cluster.queue if now - queued.arrival < _QUEUE_WINDOW_S]
    typical = totals.taken_tokens / max(1, totals.requests)
    tokens = sum(max(typical, queued.tokens) for queued in newest)
    queue = max(tokens / capacity.longest, len(newest) / capacity.max_sequences)
    in_use = sum(map(_instance_load, instances))
    if cluster.queue:  # Whatever they have left is of no use to it.
        in_use = max(in_use, sum(instance.is_healthy for instance in instances))
    return in_use + queue


def _instance_load(instance: InstanceView) -> float:
    """Whichever runs out first: blocks, seats in the batch, or time for prompts."""
    capacity = instance.capacity
    return max(
        1 - (instance.room + instance.leaving_blocks) / capacity.blocks,
        instance.requests / capacity.max_sequences,
        min(1.0, instance.prefill_tokens / capacity.max_step_tokens),
    )


class Scale(NamedTuple):
    instances: int
    reason: str


class Autoscaler:
    """It scales out for the forecast at once, and in only for the highest of the recent ones."""

    def __init__(self, sizes: Sizes, settings: SizeSettings) -> None:
        self._sizes = sizes
        self._settings = settings
        self._level = 0.0
        self._trend = 0.0
        """Of the level, each second."""
        self._forecasts: deque[tuple[float, float]] = deque()
        self._instances = 0
        self._grew_at = -math.inf

    def decide(self, load: float, instances: int, startup_s: float, now: float) -> Scale | None:
        """`instances` counts those that are starting, so a unit isn't asked for twice."""
        if instances > self._instances:  # An operator's unit gets the same grace as one of ours.
            self._grew_at = now
        self._instances = instances
        delay_s = self._settings.scale_in_delay_s or max(_SHORTEST_DELAY_S, 3 * startup_s)
        forecast = self._forecast(load, startup_s, now)
        self._forecasts.append((now, forecast))
        while self._forecasts[0][0] < now - delay_s:
            self._forecasts.popleft()

        if (wanted := self._instances_for(forecast)) > instances:
            why = f"the load fills {self._level:.1f}, and will fill {forecast:.1f} once they start"
            return Scale(wanted, why)
        peak = max(forecast for _, forecast in self._forecasts)
        has_settled = now - self._grew_at >= startup_s + delay_s
        if (
            has_settled
            and (wanted := self._instances_for(peak + _BAND * math.sqrt(peak))) < instances
        ):
            return Scale(wanted, f"for {delay_s:.0f} s the load has filled {peak:.1f} at most")
        return None

    def _forecast(self, load: float, startup_s: float, now: float) -> float:
        """Holt's linear smoothing. A falling trend is ignored: leaving takes no time."""
        elapsed_s = now - self._forecasts[-1][0] if self._forecasts else SAMPLE_S
        scale_s = max(_SHORTEST_STARTUP_S, startup_s)
        change = (load - self._level) * -math.expm1(-elapsed_s / (_LEVEL_SHARE * scale_s))
        self._level += change
        weight = -math.expm1(-elapsed_s / (_TREND_SHARE * scale_s))
        self._trend += (change / elapsed_s - self._trend) * weight
        return self._level + max(0.0, self._trend) * startup_s

    def _instances_for(self, load: float) -> int:
        sizes = self._sizes
        units = math.ceil(load / self._settings.target_load / sizes.unit)
        return min(sizes.most, max(sizes.least, units * sizes.unit))

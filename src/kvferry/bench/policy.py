"""The policy benchmark: which runs it makes, and what it concludes from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from random import Random
from statistics import geometric_mean, mean

from kvferry.config.files import user_path
from kvferry.engines.sim.profile import BUILT_IN as PROFILES
from kvferry.gateway.state.settings import RequestSettings
from kvferry.observe.records import Arrival
from kvferry.scheduler.policies.registry import BUILT_IN as POLICIES
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.replay import UNLIMITED, Scenario
from kvferry.simulator.workloads.figures import Figures
from kvferry.simulator.workloads.synthetic import generate
from kvferry.simulator.workloads.traces import read_trace
from kvferry.simulator.world import WorldSettings

LLUMNIX_AS_CODED = "llumnix (-3)"
"""Llumnix's docs give its threshold as 3, and its code as -3. The better one is the rival."""
CONTENDERS = (*POLICIES, LLUMNIX_AS_CODED)

# The light rate, and then those near saturation, where llumnix serves 30-95% of requests well.
# A trace's is its speed.
_RATES = {
    "chat": (6, 11.25, 11.5, 12),
    "rag": (6, 10.75, 11, 11.5),
    "M-M": (8, 14, 18),
    "azure": (1, 2.0, 2.1, 2.2),
}
_MOONCAKE_REQUESTS = 3000

Metric = Callable[[Figures], float]

METRICS: dict[str, Metric] = {
    "p99 TTFT": lambda f: f.ttft_s.p99 if f.ttft_s else 0,
    "p99 TTFT of the longest tenth": lambda f: f.long_ttft_s.p99 if f.long_ttft_s else 0,
    "p99 worst gap": lambda f: f.worst_gap_s.p99 if f.worst_gap_s else 0,
    "mean TTFT": lambda f: f.ttft_s.mean if f.ttft_s else 0,
    "mean latency": lambda f: f.latency_s.mean if f.latency_s else 0,
}
TARGETS = dict(zip(METRICS, (2.0, 1.5, 5.0, 1.3), strict=False))
GUARDED = ("p99 TTFT", "mean latency")
"""At no point may these be over 10% worse than the best baseline's."""


@dataclass(frozen=True)
class Point:
    workload: str
    rate: float
    is_near_saturation: bool
    instances: int = 16
    profile: str = "a10-7b"

    def __str__(self) -> str:
        return f"{self.workload} {self.rate:g}"


class Suite:
    def __init__(self, requests: int, seeds: int, azure: str | None, mooncake: str | None) -> None:
        self._requests = requests
        self._seeds = range(1, seeds + 1)
        self._traces: dict[str, list[Arrival]] = {}
        self.points = [
            Point(workload, rate, rate != rates[0])
            for workload, rates in _RATES.items()
            for rate in rates
            if azure or workload != "azure"
        ]
        if azure:
            self._traces["azure"] = read_trace(user_path(azure))[:requests]
        if mooncake:
            count = min(requests, _MOONCAKE_REQUESTS)
            self._traces["mooncake"] = read_trace(user_path(mooncake))[:count]
            self.points.append(Point("mooncake", 1, False, 8, "pro6000-8b"))

    def scenarios(self, point: Point, contender: str) -> list[Scenario]:
        """One for each seed; but a trace has nothing to draw, and is played once."""
        if trace := self._traces.get(point.workload):
            workloads = [[replace(a, arrival_s=a.arrival_s / point.rate) for a in trace]]
        else:
            workloads = [
                generate(point.workload, point.rate, self._requests, s) for s in self._seeds
            ]
        as_coded = contender == LLUMNIX_AS_CODED
        settings = WorldSettings(
            PROFILES[point.profile],
            "llumnix" if as_coded else contender,
            SchedulerSettings(max_queued=UNLIMITED, migrate_out_threshold=-3 if as_coded else None),
            RequestSettings(queue_timeout_s=UNLIMITED),
        )
        return [Scenario(arrivals, point.instances, settings) for arrivals in workloads]


@dataclass(frozen=True)
class Results:
    runs: dict[Point, dict[str, list[Figures]]]

    def value(self, point: Point, contender: str, metric: str) -> float:
        """The geometric mean over the seeds."""
        return geometric_mean(max(METRICS[metric](f), 1e-6) for f in self.runs[point][contender])

    def good(self, point: Point, contender: str) -> float:
        return mean(figures.good for figures in self.runs[point][contender])

    def ratio(self, point: Point, rivals: Iterable[str], metric: str) -> float:
        """How many times better ferry is than the best of `rivals`."""
        best = min(
            self.value(point, rival, metric) for rival in rivals if rival in self.runs[point]
        )
        return best / self.value(point, "ferry", metric)

    def gain(self, metric: str) -> float:
        """Over the points near saturation, against whichever Llumnix does better in `metric`."""
        near = [point for point in self.runs if point.is_near_saturation]
        return min(
            geometric_mean(self.ratio(point, [rival], metric) for point in near)
            for rival in ("llumnix", LLUMNIX_AS_CODED)
        )

    def worst(self, metric: str) -> tuple[float, Point]:
        """Where ferry does worst against the best baseline."""
        ratios = [(self.ratio(point, CONTENDERS[1:], metric), point) for point in self.runs]
        return min(ratios, key=lambda pair: pair[0])


def with_urgent_tenth(scenario: Scenario) -> Scenario:
    count = len(scenario.arrivals)
    urgent = set(Random(0).sample(range(count), count // 10))
    arrivals = [replace(a, priority=-(n in urgent)) for n, a in enumerate(scenario.arrivals)]
    return replace(scenario, arrivals=arrivals)

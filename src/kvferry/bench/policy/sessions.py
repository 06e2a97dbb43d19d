"""The policies on agent sessions, in a closed loop."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean
from typing import Any

import msgspec

from kvferry.bench.policy.verdicts import Tables, verdict
from kvferry.cli.results import progress
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import BUILT_IN
from kvferry.gateway.state.settings import RequestSettings
from kvferry.observe.records import Record
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.parallel import replay_all
from kvferry.simulator.replay import UNLIMITED, Scenario
from kvferry.simulator.script import ScriptedEvent
from kvferry.simulator.workloads.figures import RunMetrics, end_s, prompt_tokens_by_source
from kvferry.simulator.workloads.session_files import Session
from kvferry.simulator.workloads.sessions import SessionWorkload, sessions_within
from kvferry.simulator.workloads.settings import GoalSettings, Window
from kvferry.simulator.world import WorldSettings

HOST_MEMORY = 2
"""In times the device's."""

_INSTANCES = 8
_PROFILE = msgspec.structs.replace(BUILT_IN["pro6000-8b"], link_gb_per_s=12.5)
_CONTEXT = 200_000
_RESTARTED, _FILLING, _THRASHING = 24, 40, 80
"""Sessions for each device's worth of memory: where the restart is measured, about where they
fill memory, and where ferry must gain most."""
_TOLERABLE_WAIT_S = 180.0

FIGURES: dict[str, Callable[[RunMetrics], float]] = {
    "turns/s": lambda f: f.turns_per_s or 0,
    "mean TTFT": lambda f: f.ttft_s.mean if f.ttft_s else 0,
    "p99 TTFT": lambda f: f.ttft_s.p99 if f.ttft_s else 0,
    "p99 worst gap": lambda f: f.worst_gap_s.p99 if f.worst_gap_s else 0,
    "longest wait": lambda f: f.longest_wait_s,
    "cached": lambda f: f.cached,
}


@dataclass(frozen=True)
class SessionPoint:
    sessions: int
    host_memory: bool = False

    @property
    def load(self) -> float:
        """Sessions for each device's worth of memory."""
        return self.sessions / (1 + HOST_MEMORY * self.host_memory)

    def __str__(self) -> str:
        return f"{self.sessions}{' with host memory' * self.host_memory}"


@dataclass(frozen=True)
class Trial:
    point: SessionPoint
    policy: str
    seed: int
    restarts: bool = False
    """Whether every instance is replaced, from halfway through."""


@dataclass(frozen=True)
class TrialResult:
    figures: RunMetrics
    computed_in_second_half: int


class SessionSuite:
    def __init__(self, sessions: list[Session], duration_s: float = 3000.0) -> None:
        self._sessions = sessions_within(sessions, _CONTEXT)
        self._duration_s = duration_s

    def scenario(self, trial: Trial) -> Scenario:
        engine = EngineSettings()
        if trial.point.host_memory:
            blocks = HOST_MEMORY * _PROFILE.kv_blocks
            engine = EngineSettings(preemption_mode="swap", swap_blocks=blocks)
        settings = WorldSettings(
            _PROFILE,
            trial.policy,
            SchedulerSettings(max_queued=UNLIMITED),
            RequestSettings(queue_timeout_s=UNLIMITED),
            engine=engine,
        )
        slots, duration_s = trial.point.sessions, self._duration_s
        return Scenario(
            [],
            _INSTANCES,
            settings,
            script=(ScriptedEvent("restart", "restart", 0, duration_s / 2),) * trial.restarts,
            sessions=SessionWorkload(self._sessions, slots, duration_s, seed=trial.seed),
            keeps_hash_ids=False,
        )

    def measure(self, records: list[Record]) -> TrialResult:
        window = Window(self._duration_s / 3, self._duration_s)
        late = [record for record in records if end_s(record) >= self._duration_s / 2]
        computed = prompt_tokens_by_source(late).get("compute", 0)
        return TrialResult(RunMetrics.of(records, GoalSettings(), window), computed)

    def run(self, trials: list[Trial]) -> dict[Trial, TrialResult]:
        scenarios = list(map(self.scenario, trials))
        with progress("Simulating", sum(s.length for s in scenarios)) as advance:
            runs = zip(trials, replay_all(scenarios, advance), strict=True)
            return {trial: self.measure(run.records) for trial, run in runs}


def trials_for(points: list[SessionPoint], policies: list[str], seeds: range) -> list[Trial]:
    plain = [
        Trial(point, policy, seed) for point in points for policy in policies for seed in seeds
    ]
    restarted = (t for t in plain if t.policy == "ferry" and t.point == SessionPoint(_RESTARTED))
    return plain + [replace(trial, restarts=True) for trial in restarted]


class SessionResults:
    def __init__(self, runs: dict[Trial, TrialResult]) -> None:
        self._runs = runs
        self._points = list(dict.fromkeys(trial.point for trial in runs))
        self._policies = list(dict.fromkeys(trial.policy for trial in runs))

    def tables(self) -> Tables:
        points = [
            {"sessions": str(point), "policy": policy}
            | {figure: self._value(point, policy, figure) for figure in FIGURES}
            for point in self._points
            for policy in self._policies
        ]
        runs = [
            asdict(trial.point)
            | {"seed": trial.seed, "restart": trial.restarts}
            | {"computed_in_second_half": run.computed_in_second_half}
            | asdict(run.figures)
            for trial, run in self._runs.items()
        ]
        return {"points": points, "targets": list(self._verdicts()), "runs": runs}

    def _value(self, point: SessionPoint, policy: str, figure: str) -> float:
        """The geometric mean over the seeds, or the longest wait of them all."""
        values = [
            FIGURES[figure](run.figures)
            for trial, run in self._runs.items()
            if (trial.point, trial.policy, trial.restarts) == (point, policy, False)
        ]
        over_seeds = max if figure == "longest wait" else geometric_mean
        return over_seeds([max(value, 1e-6) for value in values])

    def _best(self, point: SessionPoint, figure: str) -> float:
        values = [self._value(point, name, figure) for name in self._policies if name != "ferry"]
        return max(values) if figure == "turns/s" else min(values)

    def _gain(self, point: SessionPoint, figure: str) -> float:
        """How many times better ferry is than the best of the others."""
        ours, best = self._value(point, "ferry", figure), self._best(point, figure)
        if figure == "longest wait":
            return max(2 * best, _TOLERABLE_WAIT_S) / ours
        return ours / best if figure == "turns/s" else best / ours

    def _verdicts(self) -> Iterator[dict[str, Any]]:
        if "ferry" in self._policies and len(self._policies) > 1:
            for host_memory in (False, True):
                if points := [p for p in self._points if p.host_memory == host_memory]:
                    yield from self._against_the_best(points)
        if restarted := [trial for trial in self._runs if trial.restarts]:
            with_it, without = (
                sum(self._runs[replace(t, restarts=on)].computed_in_second_half for t in restarted)
                for on in (True, False)
            )
            figure = "prompt tokens computed after a restart, against the run without it"
            yield verdict(figure, without / max(with_it, 1), 1 / 1.1)

    def _against_the_best(self, points: list[SessionPoint]) -> Iterator[dict[str, Any]]:
        def at_worst(figure: str, among: list[SessionPoint], target: float) -> dict[str, Any]:
            point = min(among, key=lambda point: self._gain(point, figure))
            against = ", against its limit" * (figure == "longest wait")
            name = f"{figure}{against}, at worst ({point})"
            return verdict(name, self._gain(point, figure), target)

        yield at_worst("turns/s", points, 0.98)
        for point in (point for point in points if point.load == _THRASHING):
            yield verdict(f"turns/s ({point})", self._gain(point, "turns/s"), 1.5)
        yield at_worst("mean TTFT", points, 1 / 1.1)
        gain = geometric_mean(self._gain(point, "mean TTFT") for point in points)
        memory = ", with host memory" * points[0].host_memory
        yield verdict(f"mean TTFT, as a geometric mean{memory}", gain, 1.2)
        if fitting := [point for point in points if point.load <= _FILLING]:
            yield at_worst("p99 TTFT", fitting, 1.0)
        yield at_worst("p99 worst gap", points, 3.0)
        yield at_worst("longest wait", points, 1.0)

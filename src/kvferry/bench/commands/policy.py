"""`kvferry bench policy` and `bench scheduler`."""

import argparse
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvferry.bench import policy, scheduler
from kvferry.bench.policy import CONTENDERS, GUARDED, METRICS, TARGETS, Point, Results, Suite
from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.observe.records import Record
from kvferry.simulator.parallel import replay_all
from kvferry.simulator.replay import Scenario
from kvferry.simulator.workloads.figures import GOOD_SHARE, Figures
from kvferry.simulator.workloads.settings import GoalSettings

_SATURATED = Point("chat", 12, True)
_CAPACITY_RATES = 4.0, 12.0
_CAPACITY_HALVINGS = 5


@dataclass(frozen=True)
class SuiteSettings:
    part: Literal["comparison", "priority", "capacity"] = "comparison"
    """Every policy at every point; ferry with a tenth of requests urgent; or the highest rate of
    chat at which each policy has 95% good requests, searched from 4 to 12 a second."""

    azure: Text | None = None
    """The Azure 2023 conversation trace. Without it, its points are left out."""

    mooncake: Text | None = None
    """The Mooncake conversation trace. Without it, its point is left out."""

    requests: Annotated[int, Meta(ge=10)] = 4000
    """Requests in each run."""

    seeds: PositiveInt = 3
    """Runs at each point."""

    json: bool = False
    """Print the figures as JSON, not as tables."""


@dataclass(frozen=True)
class BenchPolicySettings:
    benchmark: SuiteSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "policy", bench_policy), BenchPolicySettings)
    parser = add_command(commands, "scheduler", bench_scheduler)
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")


def bench_policy(args: argparse.Namespace) -> None:
    """Compare ferry with the baselines, in virtual time."""
    settings = options.load(BenchPolicySettings, args, os.environ).benchmark
    suite = Suite(settings.requests, settings.seeds, settings.azure, settings.mooncake)
    part = {"comparison": _comparison, "priority": _priority, "capacity": _capacity}[settings.part]
    _show(part(suite), as_json=settings.json)


def bench_scheduler(args: argparse.Namespace) -> None:
    """Time the scheduler alone."""
    rows = [
        {
            "instances": size,
            "placements a CPU-second": round(scheduler.placements_per_s("ferry", size, 20_000)),
        }
        for size in (16, 1000)
    ]
    _show({"placements": rows}, as_json=args.json)


def _comparison(suite: Suite) -> dict[str, list[dict[str, Any]]]:
    jobs = [(p, c, s) for p in suite.points for c in CONTENDERS for s in suite.scenarios(p, c)]
    found = Results({point: {contender: [] for contender in CONTENDERS} for point in suite.points})
    for (point, contender, _), figures in zip(
        jobs, _figures([job[2] for job in jobs]), strict=True
    ):
        found.runs[point][contender].append(figures)
    points = [
        {"point": str(point), "policy": contender, "good": found.good(point, contender)}
        | {metric: found.value(point, contender, metric) for metric in METRICS}
        for point in suite.points
        for contender in CONTENDERS
    ]
    verdicts = [(f"{m}, against llumnix", found.gain(m), target) for m, target in TARGETS.items()]
    for metric in GUARDED:
        ratio, point = found.worst(metric)
        verdicts.append(
            (f"{metric}, against the best baseline, at worst ({point})", ratio, 1 / 1.1)
        )
    for point in (point for point in suite.points if point.workload == "mooncake"):
        verdicts += [
            (
                f"{m} on Mooncake, against the best baseline",
                found.ratio(point, CONTENDERS[1:], m),
                1.0,
            )
            for m in ("p99 TTFT", "mean TTFT")
        ]
    return {"points": points, "targets": [_verdict(*verdict) for verdict in verdicts]}


def _priority(suite: Suite) -> dict[str, list[dict[str, Any]]]:
    plain = suite.scenarios(_SATURATED, "ferry")
    ranked = list(map(policy.with_urgent_tenth, plain))
    runs = _records(plain + ranked)
    is_urgent = [arrival.priority < 0 for scenario in ranked for arrival in scenario.arrivals]

    def value(half: list[list[Record]], metric: str, *, urgent: bool) -> float:
        records = (record for run in half for record in run)
        chosen = [r for r, flag in zip(records, is_urgent, strict=True) if flag == urgent]
        return METRICS[metric](Figures.of(chosen, GoalSettings()))

    rows = []
    for who, metric, target in (("urgent", "p99 TTFT", 5.0), ("other", "mean latency", 1 / 1.1)):
        before, after = (
            value(half, metric, urgent=who == "urgent")
            for half in (runs[: len(plain)], runs[len(plain) :])
        )
        verdict = _verdict(f"{metric} of {who} requests", before / after, target)
        rows.append(verdict | {"without priorities": before, "with": after})
    return {"targets": rows}


def _capacity(suite: Suite) -> dict[str, list[dict[str, Any]]]:
    bounds = dict.fromkeys(CONTENDERS, _CAPACITY_RATES)
    for _ in range(_CAPACITY_HALVINGS):
        rates = {contender: sum(pair) / 2 for contender, pair in bounds.items()}
        jobs = [
            (c, s)
            for c, rate in rates.items()
            for s in suite.scenarios(Point("chat", rate, True), c)
        ]
        figures = _figures([scenario for _, scenario in jobs])
        for contender, (low, high) in bounds.items():
            shares = [f.good for (c, _), f in zip(jobs, figures, strict=True) if c == contender]
            is_met = sum(shares) / len(shares) >= GOOD_SHARE
            bounds[contender] = (rates[contender], high) if is_met else (low, rates[contender])
    unmet = _CAPACITY_RATES[0]
    return {
        "capacity": [
            {"policy": contender, "chat requests a second": None if low == unmet else low}
            for contender, (low, _) in bounds.items()
        ]
    }


def _records(scenarios: list[Scenario]) -> list[list[Record]]:
    with results.progress("Simulating", sum(len(s.arrivals) for s in scenarios)) as advance:
        return [run.records for run in replay_all(scenarios, advance)]


def _figures(scenarios: list[Scenario]) -> list[Figures]:
    return [Figures.of(records, GoalSettings()) for records in _records(scenarios)]


def _verdict(figure: str, ratio: float, target: float) -> dict[str, Any]:
    return {"figure": figure, "times better": ratio, "target": target, "met": ratio >= target}


def _show(tables: dict[str, list[dict[str, Any]]], *, as_json: bool) -> None:
    if as_json:
        results.print_json(tables)
        return
    for rows in tables.values():
        cells = ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
        console.print(table(rows[0], cells), "")

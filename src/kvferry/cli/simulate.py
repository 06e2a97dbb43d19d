"""`kvferry simulate`."""

import argparse
import logging
import os
from dataclasses import dataclass, replace

from kvferry.cli import options, results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.tables import console, table
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import choose_profile
from kvferry.files.values import Value
from kvferry.ledger.settings import LedgerSettings
from kvferry.policy.choose import make_policy
from kvferry.protocol.bounds import PositiveInt, Text
from kvferry.runtime.settings import ServeSettings
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.parallel import replay_all
from kvferry.simulator.replay import UNLIMITED, Scenario
from kvferry.simulator.world import WorldSettings
from kvferry.workloads.figures import COMPARISON_HEADERS, GOOD_SHARE, Figures
from kvferry.workloads.settings import GoalSettings, ResultSettings, WorkloadSettings

log = logging.getLogger(__name__)

# A request that is turned away would make a policy's times look better.
_DEFAULTS = {"profile": "a10-7b", "max_queued": str(UNLIMITED), "queue_timeout_s": str(UNLIMITED)}


@dataclass(frozen=True)
class SweepSettings:
    policy: Text = "ferry"
    """Policies, as for serve, with commas between them."""

    instances: Text = "2"
    """Cluster sizes, with commas between them."""


@dataclass(frozen=True)
class SimulateSettings:
    workload: WorkloadSettings
    clusters: SweepSettings
    goals: GoalSettings
    results: ResultSettings
    engine: EngineSettings
    scheduling: SchedulerSettings
    requests: LedgerSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "simulate", simulate), SimulateSettings, _DEFAULTS)


def simulate(args: argparse.Namespace) -> None:
    """Play a workload on a cluster in virtual time, and compare policies and sizes."""
    settings = options.load(SimulateSettings, args, os.environ, _DEFAULTS, beside=ServeSettings)
    # In a shared config or environment, `records` is the file that a server is writing.
    output, goals = replace(settings.results, records=args.records), settings.goals
    results.check_outputs(
        reads=settings.workload.trace, records=output.records, report=output.report
    )
    scenarios = _scenarios(settings)
    with results.progress("Simulating", sum(len(s.arrivals) for s in scenarios)) as advance:
        runs = list(replay_all(scenarios, advance))
    figures = [Figures.of(run.records, goals) for run in runs]

    smallest = _smallest_clusters(figures)
    notes = [
        f"Simulated: {figures[0].requests} requests on {settings.engine.profile}.",
        goals.describe(),
        *results.first_error(runs),
    ]
    if len({one.instances for one in figures}) > 1:
        notes += [
            f"{policy}: the smallest cluster with {GOOD_SHARE:.0%} good requests has "
            f"{size} instances."
            if size
            else f"{policy}: none of these clusters has {GOOD_SHARE:.0%} good requests."
            for policy, size in smallest.items()
        ]
    if output.json:
        results.print_json({"runs": figures, "smallest_cluster": smallest})
    else:
        console.print(table(COMPARISON_HEADERS, map(Figures.comparison_row, figures)))
        console.print("", *notes, sep="\n")
    results.save(output, notes, runs, figures)


def _scenarios(settings: SimulateSettings) -> list[Scenario]:
    policies = dict.fromkeys(name.strip() for name in settings.clusters.policy.split(","))
    sizes = {
        Value(n.strip(), "--instances").parse(PositiveInt)
        for n in settings.clusters.instances.split(",")
    }
    for policy in policies:
        make_policy(policy, settings.scheduling)  # to refuse a wrong name before any run
    settings.engine.check_swap()
    if settings.engine.lookahead_tokens:
        log.warning("--lookahead-tokens is left out: a workload has no text to guess from.")
    engine = replace(settings.engine, lookahead_tokens=0)
    profile, arrivals = choose_profile(settings.engine), settings.workload.arrivals()
    return [
        Scenario(
            arrivals,
            size,
            WorldSettings(profile, policy, settings.scheduling, settings.requests, engine=engine),
            settings.engine.max_model_len,
        )
        for policy in policies
        for size in sorted(sizes)
    ]


def _smallest_clusters(figures: list[Figures]) -> dict[str | None, int | None]:
    return {
        policy: next(
            (f.instances for f in figures if f.policy == policy and f.good >= GOOD_SHARE), None
        )
        for policy in dict.fromkeys(one.policy for one in figures)
    }

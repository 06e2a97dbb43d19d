"""`kvferry simulate`."""

import argparse
import logging
import os
from dataclasses import asdict, dataclass, replace
from itertools import chain, repeat

import msgspec

from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.tables import console, table
from kvferry.config.bounds import NonNegativeFloat, PositiveFloat, PositiveInt, Text
from kvferry.config.values import Value
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import choose_profile
from kvferry.gateway.state.settings import RequestSettings
from kvferry.launcher.settings import ServeSettings
from kvferry.models.adapter import parse_lora_modules
from kvferry.protocol.errors import counted
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.simulator.parallel import replay_all
from kvferry.simulator.replay import UNLIMITED, Scenario
from kvferry.simulator.script import read_script
from kvferry.simulator.store import VirtualStoreSettings
from kvferry.simulator.workloads.breakdown import Breakdown
from kvferry.simulator.workloads.figures import GOOD_SHARE, RunMetrics
from kvferry.simulator.workloads.mix import Mix, MixSettings
from kvferry.simulator.workloads.run import RunResult
from kvferry.simulator.workloads.settings import GoalSettings, ResultSettings, WorkloadSettings
from kvferry.simulator.world import SimulatedModel, WorldSettings

log = logging.getLogger(__name__)

# A request that is rejected would make a policy's times look better.
DEFAULTS = {"profile": "a10-7b", "max_queued": str(UNLIMITED), "queue_timeout_s": str(UNLIMITED)}
_EVENTS_SHOWN = 30


@dataclass(frozen=True)
class SweepSettings:
    policy: Text = "ferry"
    """Comma-separated policies to compare, as for serve."""

    instances: Text | None = None
    """Comma-separated cluster sizes to compare. By default two units."""

    startup_s: NonNegativeFloat = 60.0
    """How long a new or restarted unit takes to load."""

    link_gb_per_s: PositiveFloat | None = None
    """The bandwidth that an instance's copies share, both ways. By default the profile's."""

    event: tuple[str, ...] = ()
    """An event at a time in seconds: kill:i0@30, freeze:i0@30, drain:i0@30, slow:i0@30,
    recover:i0@30, scale:8@30 or restart@30. Repeat the flag for more."""


@dataclass(frozen=True)
class SimulateSettings:
    workload: WorkloadSettings
    mix: MixSettings
    clusters: SweepSettings
    size: SizeSettings
    goals: GoalSettings
    results: ResultSettings
    engine: EngineSettings
    store: VirtualStoreSettings
    scheduling: SchedulerSettings
    requests: RequestSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "simulate", simulate), SimulateSettings, DEFAULTS)


def simulate(args: argparse.Namespace) -> None:
    """Run a workload on a cluster in virtual time, and compare policies and sizes."""
    each = options.load_each(SimulateSettings, args, os.environ, DEFAULTS, beside=ServeSettings)
    settings = next(iter(each.values()))
    # In a shared config or environment, `records` is the file that a server is writing.
    output, goals = replace(settings.results, records=args.records), settings.goals
    results.check_outputs(
        reads=settings.workload.trace, records=output.records, report=output.report
    )
    scenarios = _scenarios(each, keeps_hash_ids=bool(output.records))
    with results.progress("Simulating", sum(s.length for s in scenarios)) as advance:
        runs = list(replay_all(scenarios, advance))
    figures = [RunMetrics.of(run.records, goals, settings.workload.window) for run in runs]
    records = [run.records for run in runs]
    breakdowns = list(Breakdown.all_of(records, goals, settings.workload.window))

    smallest = _smallest_clusters(figures)
    workload = settings.workload.describe(figures[0].requests)
    profiles = dict.fromkeys(str(one.engine.profile) for one in each.values())
    autoscales = any(one.size.max_instances or one.size.min_instances == 0 for one in each.values())
    notes = [
        f"Simulated: {workload} on {', '.join(profiles)}.",
        goals.describe(),
        *(one.describe_sources() for one in figures if settings.workload.has_sessions),
        *results.first_error(runs),
        *chain.from_iterable(map(_history, runs, figures, repeat(autoscales))),
    ]
    if len({one.instances for one in figures}) > 1:
        notes += [
            f"{policy}: the smallest cluster with {GOOD_SHARE:.0%} good requests has "
            f"{counted(size, 'instance')}."
            if size
            else f"{policy}: none of these clusters has {GOOD_SHARE:.0%} good requests."
            for policy, size in smallest.items()
        ]
    if output.json:
        rows = [
            asdict(one) | {"instance_seconds": run.instance_seconds, "events": run.events}
            for run, one in zip(runs, figures, strict=True)
        ]
        for breakdown in breakdowns:
            for row, by_name in zip(rows, breakdown.runs, strict=True):
                row[f"{breakdown.grouping}s"] = by_name
        results.print_json({"runs": rows, "smallest_cluster": smallest})
    else:
        console.print(table(figures[0].comparison_headers, map(RunMetrics.comparison_row, figures)))
        for breakdown in breakdowns:
            console.print("", table(breakdown.headers, breakdown.rows()))
        console.print("", *notes, sep="\n")
    results.save(output, notes, runs, figures, breakdowns)


def _scenarios(each: dict[str, SimulateSettings], *, keeps_hash_ids: bool) -> list[Scenario]:
    """`each` has every model's settings. Those that aren't a model's own are the same in all."""
    settings = next(iter(each.values()))
    clusters, workload = _clusters(each), settings.workload
    policies = dict.fromkeys(name.strip() for name in settings.clusters.policy.split(","))
    scripts = [
        read_script(settings.clusters.event, first.sizes, sum(one.sizes.most for one in others))
        for first, *others in clusters
    ]
    for policy in policies:
        make_policy(policy, settings.scheduling)  # to refuse a wrong name before any run
    models = clusters[0]
    limit = max(model.longest for model in models)
    sessions = workload.session_workload(limit) if workload.has_sessions else None
    arrivals = [] if sessions else workload.arrivals()
    adapters = [name for model in models for name in model.adapter_names]
    mix = Mix.of(settings.mix, [model.name for model in models], adapters, arrivals, workload.seed)
    last_s = sessions.duration_s if sessions else arrivals[-1].arrival_s
    for cue in scripts[0]:
        if cue.time_s > last_s:
            log.warning("The run may end before %s: its last request comes at %.0f s.", cue, last_s)
    world = WorldSettings(
        models[0].profile, "", settings.scheduling, settings.requests, store=settings.store
    )
    return [
        Scenario(
            arrivals,
            sum(model.sizes.first for model in cluster),
            replace(world, policy=policy),
            limit,
            script,
            settings.clusters.startup_s,
            sessions,
            keeps_hash_ids,
            cluster,
            mix,
        )
        for policy in policies
        for cluster, script in zip(clusters, scripts, strict=True)
    ]


def _clusters(each: dict[str, SimulateSettings]) -> list[tuple[SimulatedModel, ...]]:
    """The models in each size to compare. One with fewer sizes than another stays at its last."""
    if len(each) == 1:
        ((name, only),) = each.items()
        each = {(name or "base") if only.engine.lora_modules else "": only}
    sweeps = [_in_each_size(name, settings) for name, settings in each.items()]
    return [
        tuple(sweep[min(index, len(sweep) - 1)] for sweep in sweeps)
        for index in range(max(map(len, sweeps)))
    ]


def _in_each_size(name: str, settings: SimulateSettings) -> list[SimulatedModel]:
    clusters, size = settings.clusters, settings.size
    given = clusters.instances.split(",") if clusters.instances else []
    counts = sorted({Value(n.strip(), "--instances").parse(PositiveInt) for n in given})
    sweep = [
        InstanceCounts.of(n, 2 * size.unit_size, size, settings.scheduling)
        for n in counts or [None]
    ]
    settings.engine.check_swap()
    if settings.engine.lookahead_tokens:
        log.warning("--lookahead-tokens is left out: a workload has no text to guess from.")
    if settings.engine.runner == "pooling":
        log.warning("--runner pooling is left out: every model is simulated as one that generates.")
    engine, profile = replace(settings.engine, lookahead_tokens=0), choose_profile(settings.engine)
    if clusters.link_gb_per_s:
        profile = msgspec.structs.replace(profile, link_gb_per_s=clusters.link_gb_per_s)
    adapters = tuple(parse_lora_modules(engine.lora_modules))
    return [SimulatedModel(name, profile, engine, size, sizes, adapters) for sizes in sweep]


def _history(run: RunResult, figures: RunMetrics, autoscales: bool) -> list[str]:
    """A run's instance-seconds and events, if its cluster could change."""
    if not (run.events or autoscales):
        return []
    title = f"{figures.policy} from a cluster of {figures.instances}"
    shown, more = run.events[:_EVENTS_SHOWN], len(run.events) - _EVENTS_SHOWN
    return [
        f"{title} used {run.instance_seconds:.0f} instance-seconds.",
        *(f"{event.time_s:8.1f} s  {event.kind}: {event.reason}" for event in shown),
        *[f"... and {more} more, which --json lists."] * (more > 0),
    ]


def _smallest_clusters(figures: list[RunMetrics]) -> dict[str | None, int | None]:
    return {
        policy: next(
            (f.instances for f in figures if f.policy == policy and f.good >= GOOD_SHARE), None
        )
        for policy in dict.fromkeys(one.policy for one in figures)
    }

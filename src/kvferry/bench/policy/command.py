"""The command's settings, and the choice of its part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta
from rich.console import RenderableType

from kvferry.bench.harness import OutputSettings, report
from kvferry.bench.policy import chat, sessions
from kvferry.bench.policy.verdicts import Tables
from kvferry.cli.tables import table
from kvferry.config.bounds import NonNegativeInt, PositiveFloat, PositiveInt, Text
from kvferry.config.files import user_path
from kvferry.config.values import Value
from kvferry.protocol.errors import UsageError
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.workloads.session_files import read_sessions


@dataclass(frozen=True)
class SuiteSettings:
    part: Literal["comparison", "priority", "capacity", "sessions"] = "comparison"
    """Every policy at every point; ferry with a tenth of requests urgent; the highest rate of
    chat at which each policy has 95% good requests, searched from 4 to 12 a second; or agent
    sessions in a closed loop."""

    azure: Text | None = None
    """The Azure 2023 conversation trace. Without it, its points are left out."""

    mooncake: Text | None = None
    """The Mooncake conversation trace. Without it, its point is left out."""

    requests: Annotated[int, Meta(ge=10)] = 4000
    """Requests in each run."""

    seeds: PositiveInt = 3
    """Runs at each point."""

    first_seed: NonNegativeInt = 1
    """The seed of the first of those runs. The others count up from it."""


@dataclass(frozen=True)
class SessionSuiteSettings:
    claude_code: Text | None = None
    """The folder of Claude Code sessions that --part sessions plays."""

    policies: Text = "ferry,cache-aware,dynamo,llm-d,llm-d-affinity,sglang"
    """Comma-separated policies to run on the sessions. ferry is judged against the others."""

    sessions: Text = "24,40,56,80"
    """Comma-separated numbers of sessions. With host memory, each is tripled."""

    host_memory: Literal["both", "without", "with"] = "both"
    """Whether the sessions' instances have host memory, of twice the size of the device's."""

    duration_s: PositiveFloat = 3000.0
    """The virtual time of each run of sessions. Its first third is left out of the figures."""


@dataclass(frozen=True)
class BenchPolicySettings:
    benchmark: SuiteSettings
    sessions: SessionSuiteSettings
    output: OutputSettings


def bench_policy(settings: BenchPolicySettings) -> None:
    """Compare ferry with the baselines, in virtual time."""
    own = settings.benchmark
    if own.part == "sessions":
        tables = _sessions(settings.sessions, range(own.first_seed, own.first_seed + own.seeds))
    elif settings.sessions != SessionSuiteSettings():
        raise UsageError(
            "--claude-code, --policies, --sessions, --host-memory and --duration-s are for "
            "--part sessions."
        )
    else:
        part = {"comparison": chat.comparison, "priority": chat.priority, "capacity": chat.capacity}
        suite = chat.Suite(own.requests, own.seeds, own.azure, own.mooncake, own.first_seed)
        tables = part[own.part](suite)
    report(settings.output.json, tables, _text(tables))


def _sessions(settings: SessionSuiteSettings, seeds: range) -> Tables:
    if not settings.claude_code:
        raise UsageError("--part sessions needs --claude-code FOLDER.")
    policies = list(dict.fromkeys(name.strip() for name in settings.policies.split(",")))
    for policy in policies:
        make_policy(policy, SchedulerSettings())  # to refuse a wrong name before any run
    given = settings.sessions.split(",")
    counts = sorted({Value(n.strip(), "--sessions").parse(PositiveInt) for n in given})
    memories = {"both": (False, True), "without": (False,), "with": (True,)}[settings.host_memory]
    points = [
        sessions.SessionPoint(count * (1 + sessions.HOST_MEMORY * has_it), has_it)
        for has_it in memories
        for count in counts
    ]
    suite = sessions.SessionSuite(
        read_sessions(user_path(settings.claude_code)), settings.duration_s
    )
    return sessions.SessionResults(suite.run(sessions.trials_for(points, policies, seeds))).tables()


def _text(tables: Tables) -> Iterator[RenderableType]:
    """Each run's own figures are too many for a table."""
    for rows in (rows for name, rows in tables.items() if rows and name != "runs"):
        cells = ([f"{v:.2f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
        yield from (table(rows[0], cells), "")

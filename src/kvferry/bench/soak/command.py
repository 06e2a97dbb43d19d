"""`kvferry soak`."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
from rich.console import RenderableType

from kvferry.bench.harness import OutputSettings, report
from kvferry.bench.processes import require_linux
from kvferry.bench.servers import unwind_on_signals
from kvferry.bench.soak.run import run_soak
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.verdict import Findings, causes
from kvferry.cli.results import progress
from kvferry.cli.tables import table
from kvferry.protocol.errors import CommandError
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.settings import SchedulerSettings

_OUTCOMES = "answered", "dropped", "cut off", "failed", "wrong", "stuck"


@dataclass(frozen=True)
class SoakSettings:
    load: LoadSettings
    cluster: ClusterSettings
    output: OutputSettings


def soak(settings: SoakSettings) -> None:
    """Load a live sim cluster through faults, and check every answer and every leak."""
    require_linux("A soak")
    make_policy(settings.cluster.policy, SchedulerSettings())
    unwind_on_signals()
    with progress("Soak", math.ceil(settings.load.duration_s)) as advance:
        found = asyncio.run(run_soak(settings.load, settings.cluster, advance))
    failures = causes(found)
    report(settings.output.json, msgspec.to_builtins(found) | {"causes": failures}, _text(found))
    if failures:
        raise CommandError(
            "\n- ".join((f"The soak of seed {settings.load.seed} fails.", *failures))
        )


def _text(found: Findings) -> Iterator[RenderableType]:
    totals = {
        "Requests": {outcome: found.requests[outcome] for outcome in _OUTCOMES},
        "Faults": dict(sorted(found.faults.items())),
        "Dropped clients": found.drops,
        "Migrations asked for": found.migrations_asked,
        "Migrations and resumes": found.moves,
    }
    for what, counts in totals.items():
        yield f"{what}: {sum(counts.values()):,} {_listed(counts)}"
    yield f"Pressure: {_listed(found.pressure).strip('()')}\n"
    yield "Judged for growth, from the first rest to the second:"
    rows = (
        (
            id,
            f"{early.memory_bytes / 1e6:.1f} to {late.memory_bytes / 1e6:.1f}",
            f"{early.files} to {late.files}",
            f"{early.threads} to {late.threads}",
        )
        for id, early, late in found.long_lived()
    )
    yield table(("process", "MB", "open files", "threads"), rows)
    if not causes(found):
        yield "\nThe soak passes, and left nothing behind."


def _listed(counts: Mapping[str, int]) -> str:
    return f"({', '.join(f'{name} {count:,}' for name, count in counts.items())})" if counts else ""

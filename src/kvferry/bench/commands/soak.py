"""`kvferry soak`."""

import argparse
import asyncio
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from kvferry.bench.processes import require_linux, unwind_on_signals
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.verdict import Findings, causes
from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import SMALL_MODEL
from kvferry.cli.tables import console, table
from kvferry.protocol.errors import CommandError
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.settings import SchedulerSettings

_OUTCOMES = "answered", "dropped", "failed", "wrong", "stuck"


@dataclass(frozen=True)
class OutputSettings:
    json: bool = False
    """Print the findings as JSON, not as tables."""


@dataclass(frozen=True)
class SoakSettings:
    load: LoadSettings
    cluster: ClusterSettings
    output: OutputSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "soak", soak), SoakSettings)


def soak(args: argparse.Namespace) -> None:
    """Load a live sim cluster through faults, and check every answer and every leak."""
    from kvferry.bench.soak import run

    settings = options.load(SoakSettings, args, os.environ)
    require_linux("A soak")
    make_policy(settings.cluster.policy, SchedulerSettings())
    unwind_on_signals()
    with results.progress("Soak", math.ceil(settings.load.duration_s)) as advance:
        found = asyncio.run(run.soak(SMALL_MODEL, settings.load, settings.cluster, advance))
    failures = causes(found)
    if settings.output.json:
        results.print_json(msgspec.to_builtins(found) | {"causes": failures})
    else:
        _show(found)
    if failures:
        raise CommandError(
            "\n- ".join((f"The soak of seed {settings.load.seed} fails.", *failures))
        )
    if not settings.output.json:
        console.print("\nThe soak passes, and left nothing behind.")


def _show(found: Findings) -> None:
    totals = {
        "Requests": {outcome: found.requests[outcome] for outcome in _OUTCOMES},
        "Faults": found.faults,
        "Dropped clients": found.drops,
        "Migrations asked for": found.migrations_asked,
        "Migrations and resumes": found.moves,
    }
    for what, counts in totals.items():
        console.print(f"{what}: {sum(counts.values()):,}", _listed(counts))
    console.print("Pressure:", _listed(found.pressure).strip("()"), "\n")
    rows = (
        (id, *(f"{use.memory_bytes / 1e6:.1f}" for use in uses), *(use.files for use in uses))
        for id, *uses in found.long_lived()
    )
    console.print(table(("process", "early MB", "late MB", "early files", "late files"), rows))


def _listed(counts: Mapping[str, int]) -> str:
    return f"({', '.join(f'{name} {count:,}' for name, count in counts.items())})" if counts else ""

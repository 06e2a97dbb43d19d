"""`kvferry bench observe`."""

import argparse
import asyncio
import os
from dataclasses import dataclass

from kvferry.bench.processes import require_linux, unwind_on_signals
from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import SMALL_MODEL
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt
from kvferry.config.plugins import require_extra


@dataclass(frozen=True)
class RoundSettings:
    rounds: PositiveInt = 30
    """Turns for each server. The figures are their medians."""

    json: bool = False
    """Print the figures as JSON, not as a table."""


@dataclass(frozen=True)
class BenchObserveSettings:
    benchmark: RoundSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "observe", bench_observe), BenchObserveSettings)


def bench_observe(args: argparse.Namespace) -> None:
    """Measure what metrics and tracing take from a gateway's throughput."""
    from kvferry.bench.observe import STREAMS, TOKENS, measure

    settings = options.load(BenchObserveSettings, args, os.environ).benchmark
    require_linux("This benchmark")
    require_extra("This benchmark", "opentelemetry.exporter.otlp.proto.http", "otel")
    unwind_on_signals()
    cost = asyncio.run(measure(SMALL_MODEL, settings.rounds))
    if settings.json:
        results.print_json(cost._asdict())
        return
    rows = ("--no-observe", f"{cost.without:,.0f}"), ("metrics and traces", f"{cost.observed:,.0f}")
    console.print(table(("", "chunks a CPU-second"), rows))
    console.print(
        f"\nOn {STREAMS} streams of {TOKENS} tokens, they cost {cost.loss:.1%} (target 5%).",
        f"The exporter's own process takes {cost.exporter:.1%} as much CPU as the gateway.",
        sep="\n",
    )

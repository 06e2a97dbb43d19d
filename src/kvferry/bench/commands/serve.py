"""`kvferry bench serve`."""

import argparse
import os
from dataclasses import astuple, dataclass, fields, replace
from itertools import count

from kvferry.cli import results
from kvferry.cli.admin import DEFAULT_URL, base_url
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveFloat, Text
from kvferry.processes import raise_open_file_limit
from kvferry.protocol.errors import CommandError, counted
from kvferry.simulator.workloads.figures import Figures, Spread
from kvferry.simulator.workloads.settings import GoalSettings, ResultSettings, WorkloadSettings


@dataclass(frozen=True)
class TargetSettings:
    url: Text = DEFAULT_URL
    """Any OpenAI-style server whose /v1/completions takes token ids."""

    served_model_name: Text | None = None
    """The model to ask for. By default, the first that the server lists."""

    api_key: Text | None = None
    """The server's API key."""

    admin_key: Text | None = None
    """A kvferry server's admin key, to count migrations and preemptions."""

    read_timeout_s: PositiveFloat = 600.0
    """How long a request may hear nothing before it counts as failed."""


@dataclass(frozen=True)
class BenchServeSettings:
    server: TargetSettings
    workload: WorkloadSettings
    goals: GoalSettings
    results: ResultSettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "serve", bench_serve), BenchServeSettings)


def bench_serve(args: argparse.Namespace) -> None:
    """Play a workload against a live server."""
    import uvloop

    from kvferry.bench.load import LoadClient

    settings = options.load(BenchServeSettings, args, os.environ)
    server, output = settings.server, replace(settings.results, records=args.records)
    results.check_outputs(
        reads=settings.workload.trace, records=output.records, report=output.report
    )
    arrivals, done = settings.workload.arrivals(), count(1)
    raise_open_file_limit()
    client = LoadClient(
        base_url(server.url), server.api_key, server.admin_key, server.read_timeout_s
    )
    with results.progress("Requests", len(arrivals)) as advance:
        run = uvloop.run(
            client.play(arrivals, server.served_model_name, lambda: advance(next(done)))
        )

    figures = Figures.of(run.records, settings.goals)
    notes = [
        f"Measured: {counted(figures.requests, 'request')} at {server.url}. "
        f"{settings.goals.describe()}",
        f"{figures.good:.1%} were good, and {figures.errors} failed.",
        f"There were {figures.migrations} migrations and {figures.preemptions} preemptions."
        if figures.policy
        else "Migrations and preemptions are counted only through kvferry's admin routes.",
        *results.first_error([run]),
    ]
    if output.json:
        results.print_json({"runs": [figures]})
    else:
        spreads = {
            "first token": figures.ttft_s,
            "per token": figures.token_s,
            "worst gap": figures.worst_gap_s,
            "whole request": figures.latency_s,
        }
        rows = [
            (name, *(f"{s * 1000:.1f}" for s in astuple(one)))
            for name, one in spreads.items()
            if one
        ]
        console.print(table(("ms", *(field.name for field in fields(Spread))), rows))
        console.print("", *notes, sep="\n")
    results.save(output, notes, [run], [figures])
    if figures.errors == figures.requests:
        raise CommandError(f"Every request failed. The first: {run.records[0].error}")

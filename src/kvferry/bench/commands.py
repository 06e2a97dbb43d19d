"""Declares the commands `kvferry bench ...` and `kvferry soak`."""

import argparse
import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TypeVar

from kvferry.bench.engine import BenchEngineSettings, bench_engine
from kvferry.bench.gateway.command import BenchGatewaySettings, bench_gateway
from kvferry.bench.migration import BenchMigrationSettings, bench_migration
from kvferry.bench.observe import BenchObserveSettings, bench_observe
from kvferry.bench.policy.command import BenchPolicySettings, bench_policy
from kvferry.bench.scheduler import bench_scheduler
from kvferry.bench.serve import BenchServeSettings, bench_serve
from kvferry.bench.soak.command import SoakSettings, soak
from kvferry.bench.store import BenchStoreSettings, bench_store
from kvferry.bench.transfer import BenchTransferSettings, bench_transfer
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import OWN_CLUSTER, SMALL_MODEL
from kvferry.launcher.settings import ServeSettings

T = TypeVar("T")


def register(commands: Commands) -> None:
    _add(commands, "soak", soak, SoakSettings)
    group = commands.add_parser("bench", help="Run a benchmark.")
    bench = group.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    _add(bench, "policy", bench_policy, BenchPolicySettings)
    scheduler = add_command(bench, "scheduler", bench_scheduler)
    scheduler.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    options.add_flags(add_command(bench, "serve", bench_serve), BenchServeSettings)
    parser = _add(bench, "migration", bench_migration, BenchMigrationSettings, OWN_CLUSTER)
    parser.usage = "kvferry bench migration [MODEL] [flags of serve]"
    _add(bench, "transfer", bench_transfer, BenchTransferSettings)
    _add(bench, "gateway", bench_gateway, BenchGatewaySettings)
    defaults = {"model": SMALL_MODEL}
    parser = _add(bench, "engine", bench_engine, BenchEngineSettings, defaults, ServeSettings)
    parser.usage = "kvferry bench engine [MODEL] [flags]"
    parser = _add(bench, "store", bench_store, BenchStoreSettings, OWN_CLUSTER)
    parser.usage = "kvferry bench store [MODEL] --kv-store URL [flags of serve]"
    _add(bench, "observe", bench_observe, BenchObserveSettings)


def _add(
    commands: Commands,
    name: str,
    run: Callable[[T], None],
    settings: type[T],
    defaults: Mapping[str, str] = {},
    beside: type | None = None,
) -> argparse.ArgumentParser:
    """Add a command that has a flag for each setting, and runs with the loaded settings."""

    @wraps(run)
    def load_and_run(args: argparse.Namespace) -> None:
        run(options.load(settings, args, os.environ, defaults, beside))

    parser = add_command(commands, name, load_and_run)
    options.add_flags(parser, settings, defaults)
    return parser

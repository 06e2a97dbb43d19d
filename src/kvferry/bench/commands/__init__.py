"""The commands `kvferry bench ...` and `kvferry soak`."""

from kvferry.bench.commands import (
    engine,
    gateway,
    migration,
    observe,
    policy,
    serve,
    soak,
    store,
    transfer,
)
from kvferry.cli.commands import Commands


def register(commands: Commands) -> None:
    soak.register(commands)
    bench = commands.add_parser("bench", help="Run a benchmark.")
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for module in (policy, serve, migration, transfer, gateway, engine, store, observe):
        module.register(benchmarks)

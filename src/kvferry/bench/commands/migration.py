"""`kvferry bench migration`."""

import argparse
import logging
import os
from dataclasses import dataclass

import httpx

from kvferry.bench.migration import SPARE_TOKENS, Loss, Mover, TimedMove
from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import OWN_CLUSTER, with_own_cluster
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_CONTEXTS = (256, 1024, 2048, 4096)
_AMONG_NEIGHBOURS = 2000


@dataclass(frozen=True)
class MoveSettings:
    rounds: PositiveInt = 5
    """Migrations at each size. The figures are their medians."""

    json: bool = False
    """Print the figures as JSON, not as a table."""


@dataclass(frozen=True)
class BenchMigrationSettings(ServeSettings):
    benchmark: MoveSettings


def register(commands: Commands) -> None:
    parser = add_command(commands, "migration", bench_migration)
    parser.usage = "kvferry bench migration [MODEL] [flags of serve]"
    options.add_flags(parser, BenchMigrationSettings, OWN_CLUSTER)


def bench_migration(args: argparse.Namespace) -> None:
    """Start a cluster, and time migrations of 256 to 4,096 tokens."""
    settings = options.load(BenchMigrationSettings, args, os.environ, OWN_CLUSTER)
    if settings.engine.lookahead_tokens:
        raise UsageError(
            "With --lookahead-tokens, a gap between tokens isn't a step. Leave it out."
        )

    async def measure(api: httpx.AsyncClient, admin: httpx.AsyncClient) -> None:
        mover = Mover(api, admin, settings.benchmark.rounds)
        room, moves = await mover.longest() - SPARE_TOKENS, []
        if not (contexts := [context for context in _CONTEXTS if context <= room]):
            raise UsageError(f"The benchmark needs room for {_CONTEXTS[0] + SPARE_TOKENS} tokens.")
        for context in contexts:
            log.info("Moving %d tokens", context)
            moves.append(await mover.to_an_idle_instance(context))
        log.info("Moving between neighbours")
        loss = await mover.between_neighbours(min(_AMONG_NEIGHBOURS, room // 2))
        if settings.benchmark.json:
            results.print_json({"moves": moves, "neighbours": loss})
        else:
            _show(moves, loss)

    with_own_cluster(settings, measure)


def _show(moves: list[TimedMove], loss: Loss) -> None:
    headers = "context", "usual gap", "pause", "extra steps", "computed", "fetched", "recomputing"
    rows = [
        (
            *(m.context_tokens, f"{m.gap_ms:.0f} ms", f"{m.pause_ms:.0f} ms"),
            *(f"{m.extra_steps:.2f}", f"{m.computed_tokens:g}", f"{m.fetched_mb:.0f} MB"),
            f"{m.recompute_ms:,.0f} ms",
        )
        for m in moves
    ]
    console.print(table(headers, rows))
    console.print(
        f"\nTo a move of {loss.context_tokens} tokens, a neighbour loses {loss.at_source:.2f} "
        f"steps at the source, and {loss.at_destination:.2f} at the destination.",
        "The targets are at most one extra step, and at most one step lost.",
        sep="\n",
    )

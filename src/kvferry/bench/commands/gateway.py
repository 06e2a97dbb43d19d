"""`kvferry bench gateway`."""

import argparse
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvferry.bench.processes import require_linux, unwind_on_signals
from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import SMALL_MODEL
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveFloat, PositiveInt, Text
from kvferry.config.files import user_path
from kvferry.processes import raise_open_file_limit
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_USUAL_FOLDER = ".venv-routers"
_FEWER_STREAMS = (32, 256)


@dataclass(frozen=True)
class GatewayBench:
    routers: Text | None = None
    """A Python environment with vllm-router and sglang-router. By default .venv-routers, if any."""

    part: Literal["all", "throughput", "first-token", "stall", "unread", "flood"] = "all"
    """stall streams beside huge requests, and unread has clients that never read. flood sends the
    largest requests without pause, and isn't part of all."""

    flood_s: PositiveFloat = 60.0
    """How long the flood of each shape of request lasts."""

    max_model_len: Annotated[int, Meta(ge=4096)] = 8192
    """The server's context during a flood."""

    streams: PositiveInt = 2000
    """The most streams to have open at once."""

    rounds: PositiveInt = 3
    """Turns for each contender. The figures are their medians."""

    json: bool = False
    """Print the figures as JSON, not as tables."""


@dataclass(frozen=True)
class BenchGatewaySettings:
    benchmark: GatewayBench


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "gateway", bench_gateway), BenchGatewaySettings)


def bench_gateway(args: argparse.Namespace) -> None:
    """Measure a gateway's throughput and delay, beside vllm-router and sglang-router."""
    import uvloop

    settings = options.load(BenchGatewaySettings, args, os.environ).benchmark
    require_linux("This benchmark")
    raise_open_file_limit()
    unwind_on_signals()
    figures = uvloop.run(_measure(settings, _find_routers(settings.routers)))
    if settings.json:
        results.print_json(figures)
    else:
        _show(figures, settings.streams)


def _find_routers(given: str | None) -> Path | None:
    folder = user_path(given or _USUAL_FOLDER).absolute()
    if (folder / "bin/vllm-router").exists() and any(folder.glob("lib/*/*/sglang_router")):
        return folder
    absent = (
        f"{folder} doesn't have the two routers. To get them: python3 -m venv {folder} && "
        f"{folder}/bin/pip install vllm-router sglang-router"
    )
    if given:
        raise UsageError(absent)
    log.warning("Measuring kvferry alone. %s", absent)
    return None


async def _measure(settings: GatewayBench, routers: Path | None) -> dict[str, Any]:
    from kvferry.bench.gateway.measure import Bench

    bench, most = Bench(SMALL_MODEL, routers, settings.rounds), settings.streams
    figures: dict[str, Any] = {}
    if settings.part in ("all", "throughput"):
        counts = [*(count for count in _FEWER_STREAMS if count < most), most]
        log.info("Measuring throughput, with up to %d streams", most)
        figures["throughput"] = [row._asdict() for row in await bench.throughput(counts)]
    if settings.part in ("all", "first-token"):
        log.info("Measuring first tokens")
        figures["added_to_first_token_ms"] = await bench.added_to_first_token_ms()
    if settings.part in ("all", "stall"):
        log.info("Measuring a stream beside huge requests")
        figures["worst_gap_ms"] = await bench.worst_gaps_ms()
    if settings.part in ("all", "unread"):
        log.info("Measuring clients that never read")
        figures["clients"] = {
            kind: (await bench.burden(most, reading=kind == "reading"))._asdict()
            for kind in ("reading", "not reading")
        }
    if settings.part == "flood":
        log.info("Measuring a stream and small requests beside a flood")
        floods = await bench.floods(settings.flood_s, settings.max_model_len)
        figures["floods"] = {shape: flooded._asdict() for shape, flooded in floods.items()}
    return figures


def _show(figures: dict[str, Any], clients: int) -> None:
    if rows := figures.get("throughput"):
        console.print("Chunks a CPU-second. The target is half the faster router's.")
        cells = (
            (
                row["streams"],
                *(f"{rate:,.0f}" for rate in row["chunks_per_cpu_s"].values()),
                row["share"] and f"{row['share']:.0%}",
            )
            for row in rows
        )
        console.print(table(("streams", *rows[0]["chunks_per_cpu_s"], "share"), cells), "")
    if added := figures.get("added_to_first_token_ms"):
        console.print("Added to the first token, at the median. The target is under 1 ms.")
        delays = ((name, *(f"{ms:.2f} ms" for ms in row.values())) for name, row in added.items())
        console.print(table(("requests", *next(iter(added.values()))), delays), "")
    if gaps := figures.get("worst_gap_ms"):
        worst = ((name, f"{ms:.0f} ms") for name, ms in gaps.items())
        console.print(table(("a stream beside", "its worst gap"), worst), "")
    if floods := figures.get("floods"):
        console.print("The targets are no gap over 250 ms, and under 2,000 MB.")
        outcomes = (
            (
                shape,
                ", ".join(f"{count} of {status}" for status, count in statuses.items()),
                *(f"{figure:,.0f}" for figure in others),
            )
            for shape, (statuses, *others) in ((s, row.values()) for s, row in floods.items())
        )
        headers = "a flood of", "got", "worst gap, ms", "slowest small request, ms", "peak, MB"
        console.print(table(headers, outcomes))
    if burdens := figures.get("clients"):
        console.print(f"What {clients:,} clients cost the gateway.")
        costs = ((k, f"{b['cpu_s']:.2f} s", f"{b['added_mb']:.0f} MB") for k, b in burdens.items())
        console.print(table(("", "CPU", "memory"), costs))

"""`kvferry bench gateway`."""

import logging
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import uvloop
from msgspec import Meta
from rich.console import RenderableType

from kvferry.bench.gateway.measure import GatewayBench
from kvferry.bench.harness import OutputSettings, report
from kvferry.bench.processes import require_linux
from kvferry.bench.servers import unwind_on_signals
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveFloat, PositiveInt, Text
from kvferry.config.files import user_path
from kvferry.processes import raise_open_file_limit
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_USUAL_FOLDER = ".venv-routers"
_FEWER_STREAMS = (32, 256)


@dataclass(frozen=True)
class PartSettings:
    routers: Text | None = None
    """A Python environment with vllm-router and sglang-router. By default .venv-routers, if any."""

    part: Literal[
        "all", "throughput", "apis", "turn", "first-token", "stall", "unread", "flood"
    ] = "all"
    """apis compares Responses and Messages with chat, and turn times an agent's long turn. stall
    streams beside huge requests, and unread has clients that never read. flood sends the largest
    requests without pause, and isn't part of all."""

    flood_s: PositiveFloat = 60.0
    """How long the flood of each shape of request lasts."""

    max_model_len: Annotated[int, Meta(ge=4096)] = 8192
    """The server's context during a flood."""

    streams: PositiveInt = 2000
    """The most streams to have open at once."""

    rounds: PositiveInt = 3
    """Turns for each contender. The figures are their medians."""


@dataclass(frozen=True)
class BenchGatewaySettings:
    benchmark: PartSettings
    output: OutputSettings


def bench_gateway(settings: BenchGatewaySettings) -> None:
    """Measure a gateway's throughput and delay, beside vllm-router and sglang-router."""
    require_linux("This benchmark")
    raise_open_file_limit()
    unwind_on_signals()
    own = settings.benchmark
    figures = uvloop.run(_measure(own, _find_routers(own.routers)))
    report(settings.output.json, figures, _text(figures, own.streams))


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


async def _measure(settings: PartSettings, routers: Path | None) -> dict[str, Any]:
    bench, most = GatewayBench(routers, settings.rounds), settings.streams
    figures: dict[str, Any] = {}
    if settings.part in ("all", "throughput"):
        counts = [*(count for count in _FEWER_STREAMS if count < most), most]
        log.info("Measuring throughput, with up to %d streams", most)
        figures["throughput"] = await bench.throughput(counts)
    if settings.part in ("all", "apis"):
        log.info("Measuring the throughput of each API")
        figures["apis"] = await bench.api_throughput(most)
    if settings.part in ("all", "turn"):
        log.info("Measuring an agent's turn")
        figures["turn"] = await bench.turn_cost()
    if settings.part in ("all", "first-token"):
        log.info("Measuring first tokens")
        figures["added_to_first_token_ms"] = await bench.added_to_first_token_ms()
    if settings.part in ("all", "stall"):
        log.info("Measuring a stream beside huge requests")
        figures["worst_gap_ms"] = await bench.worst_gaps_ms()
    if settings.part in ("all", "unread"):
        log.info("Measuring clients that never read")
        figures["clients"] = {
            kind: await bench.client_cost(most, reading=kind == "reading")
            for kind in ("reading", "not reading")
        }
    if settings.part == "flood":
        log.info("Measuring a stream and small requests beside a flood")
        figures["floods"] = await bench.floods(settings.flood_s, settings.max_model_len)
    return figures


def _text(figures: dict[str, Any], clients: int) -> Iterator[RenderableType]:
    if rows := figures.get("throughput"):
        yield "Chunks a CPU-second. The target is 75% of the faster router's."
        cells = (
            (streams, *(f"{rate:,.0f}" for rate in rates.values()), share and f"{share:.0%}")
            for streams, rates, share in map(astuple, rows)
        )
        yield from (table(("streams", *rows[0].chunks_per_cpu_s, "share"), cells), "")
    if apis := figures.get("apis"):
        yield "Chunks a CPU-second on each API. The target is 80% of chat's."
        shares = ((api, f"{t.chunks_per_cpu_s:,.0f}", f"{t.share:.0%}") for api, t in apis.items())
        yield from (table(("API", "chunks", "share"), shares), "")
    if turn := figures.get("turn"):
        yield "From a request's arrival to its placement. The target is 5 times less than unseen."
        sizes = f"{turn.prompt_tokens:,}", f"{turn.new_tokens:,}"
        times = f"{turn.unseen_ms:.0f} ms", f"{turn.next_turn_ms:.1f} ms", f"{turn.speedup:.1f}"
        columns = "tokens", "new", "unseen", "as the next turn", "times less"
        yield from (table(columns, [(*sizes, *times)]), "")
    if added := figures.get("added_to_first_token_ms"):
        yield "Added to the first token, at the median. The target is under 1 ms."
        delays = ((name, *(f"{ms:.2f} ms" for ms in row.values())) for name, row in added.items())
        yield from (table(("requests", *next(iter(added.values()))), delays), "")
    if gaps := figures.get("worst_gap_ms"):
        worst = ((name, f"{ms:.0f} ms") for name, ms in gaps.items())
        yield from (table(("a stream beside", "its worst gap"), worst), "")
    if floods := figures.get("floods"):
        yield "The targets are no gap over 250 ms, and under 2,000 MB."
        outcomes = (
            (
                shape,
                ", ".join(f"{count} of {status}" for status, count in result.statuses.items()),
                *(f"{figure:,.0f}" for figure in astuple(result)[1:]),
            )
            for shape, result in floods.items()
        )
        headers = "a flood of", "got", "worst gap, ms", "slowest small request, ms", "peak, MB"
        yield table(headers, outcomes)
    if costs := figures.get("clients"):
        yield f"What {clients:,} clients cost the gateway."
        uses = ((kind, f"{c.cpu_s:.2f} s", f"{c.added_mb:.0f} MB") for kind, c in costs.items())
        yield table(("", "CPU", "memory"), uses)

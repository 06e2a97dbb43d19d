"""`kvferry bench observe`: the same streams from servers with and without metrics and tracing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from aiohttp import web

from kvferry.bench.harness import OutputSettings, medians, report, take_turns
from kvferry.bench.processes import children_of, cpu_s, require_linux
from kvferry.bench.servers import RunningServer, sim_server, unwind_on_signals
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveInt
from kvferry.config.plugins import require_extra
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

_STREAMS = 64
_TOKENS = 100
_PROFILE = {"base_ms": 10}


@dataclass(frozen=True)
class RoundSettings:
    rounds: PositiveInt = 30
    """Turns for each server. The figures are their medians."""


@dataclass(frozen=True)
class BenchObserveSettings:
    benchmark: RoundSettings
    output: OutputSettings


@dataclass(frozen=True)
class ObservingCost:
    without: float
    """Chunks for each CPU-second of the gateway's process, which also derives the metrics."""
    observed: float
    loss: float
    """The share of throughput that is lost, as a median over the rounds."""
    exporter: float
    """The CPU time of the process that exports traces, as a share of the gateway's."""


def bench_observe(settings: BenchObserveSettings) -> None:
    """Measure what metrics and tracing take from a gateway's throughput."""
    require_linux("This benchmark")
    require_extra("This benchmark", "opentelemetry.exporter.otlp.proto.http", "otel")
    unwind_on_signals()
    cost = asyncio.run(_measure(settings.benchmark.rounds))
    rows = ("--no-observe", f"{cost.without:,.0f}"), ("metrics and traces", f"{cost.observed:,.0f}")
    text = (
        table(("", "chunks a CPU-second"), rows),
        f"\nOn {_STREAMS} streams of {_TOKENS} tokens, they cost {cost.loss:.1%} (target 5%).",
        f"The exporter's own process takes {cost.exporter:.1%} as much CPU as the gateway.",
    )
    report(settings.output.json, cost, text)


async def _measure(count: int) -> ObservingCost:
    async with (
        _collector() as collector,
        sim_server("--no-observe", profile=_PROFILE) as without,
        sim_server("--otlp-traces-endpoint", collector, profile=_PROFILE) as observed,
    ):
        servers = {"without": without, "observed": observed}
        for server in servers.values():
            await _chunks_per_cpu_s(server)
        pids = _exporter_of(observed.pid), observed.pid
        before = list(map(cpu_s, pids))
        rounds = await take_turns(servers, _chunks_per_cpu_s, count)
        exporter_s, gateway_s = (cpu_s(pid) - s for pid, s in zip(pids, before, strict=True))
    loss = median(1 - one["observed"] / one["without"] for one in rounds)
    return ObservingCost(**medians(rounds, servers), loss=loss, exporter=exporter_s / gateway_s)


async def _chunks_per_cpu_s(server: RunningServer) -> float:
    async def stream(number: int) -> None:
        body = {"prompt": f"Count from {number}.", "max_tokens": _TOKENS, "ignore_eos": True}
        async with server.client.request("/v1/completions", body | {"stream": True}) as reply:
            if not (await reply.read()).endswith(b"[DONE]\n\n"):
                raise CommandError(f"A stream failed, with status {reply.status}.")

    began = cpu_s(server.pid)
    await asyncio.gather(*map(stream, range(_STREAMS)))
    await asyncio.sleep(0.15)  # The last events are still on their way to the observers.
    return _STREAMS * _TOKENS / (cpu_s(server.pid) - began)


@asynccontextmanager
async def _collector() -> AsyncIterator[str]:
    """Yield the URL of a trace collector that discards what it gets."""

    async def discard(request: web.BaseRequest) -> web.Response:
        await request.content.read()
        return web.Response()

    await (runner := web.ServerRunner(web.Server(discard))).setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0).start()
        yield f"http://{LOOPBACK}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _exporter_of(server: int) -> int:
    children = children_of(server)
    return next(c for c in children if b"Traces" in Path(f"/proc/{c}/cmdline").read_bytes())

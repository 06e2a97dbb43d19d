"""What metrics and tracing cost a gateway: the same streams, from servers with and without them."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvferry.bench.processes import Served, children_of, cpu_s, serving
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

STREAMS = 64
TOKENS = 100
_PROFILE = "base_ms: 10\n"


class Cost(NamedTuple):
    without: float
    """Chunks for each CPU-second of the gateway's process, which also derives the metrics."""
    observed: float
    loss: float
    """The median of the rounds' shares."""
    exporter: float
    """The CPU time of the process that exports traces, as a share of the gateway's."""


async def measure(model: str, rounds: int) -> Cost:
    async with AsyncExitStack() as stack:
        profile = Path(stack.enter_context(tempfile.TemporaryDirectory()), "profile.yaml")
        await asyncio.to_thread(profile.write_text, _PROFILE)
        common = model, "--engine", "sim", "--profile", str(profile)
        tracing = "--otlp-traces-endpoint", await stack.enter_async_context(_collector())
        servers = [
            await stack.enter_async_context(serving(*common, *flags))
            for flags in (("--no-observe",), tracing)
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())
        rates: dict[Served, list[float]] = {server: [] for server in servers}
        for server in servers:
            await _round(http, server)
        pids = _exporter_of(servers[1].process.pid), servers[1].process.pid
        before = list(map(cpu_s, pids))
        for number in range(rounds):
            for server in servers[:: 1 if number % 2 else -1]:
                rates[server].append(await _round(http, server))
        exporter_s, gateway_s = (cpu_s(pid) - s for pid, s in zip(pids, before, strict=True))
    without, observed = rates.values()
    loss = median(1 - one / other for one, other in zip(observed, without, strict=True))
    return Cost(median(without), median(observed), loss, exporter_s / gateway_s)


async def _round(http: aiohttp.ClientSession, server: Served) -> float:
    async def stream(number: int) -> None:
        body = {"prompt": f"Count from {number}.", "max_tokens": TOKENS, "ignore_eos": True}
        async with http.post(f"{server.url}/v1/completions", json=body | {"stream": True}) as reply:
            if not (await reply.read()).endswith(b"[DONE]\n\n"):
                raise CommandError(f"A stream failed, with status {reply.status}.")

    began = cpu_s(server.process.pid)
    await asyncio.gather(*map(stream, range(STREAMS)))
    await asyncio.sleep(0.15)  # Its last events are still on their way.
    return STREAMS * TOKENS / (cpu_s(server.process.pid) - began)


@asynccontextmanager
async def _collector() -> AsyncIterator[str]:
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

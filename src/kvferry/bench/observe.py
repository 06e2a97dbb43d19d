"""What metrics and tracing cost a gateway: the same streams, from servers with and without them."""

import asyncio
import re
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvferry.protocol.addresses import LOOPBACK
from kvferry.protocol.errors import CommandError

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


class _Server(NamedTuple):
    url: str
    pid: int


async def measure(model: str, rounds: int) -> Cost:
    async with AsyncExitStack() as stack:
        profile = Path(stack.enter_context(tempfile.TemporaryDirectory()), "profile.yaml")
        await asyncio.to_thread(profile.write_text, _PROFILE)
        common = model, "--engine", "sim", "--profile", str(profile), "--port", "0"
        tracing = "--otlp-traces-endpoint", await stack.enter_async_context(_collector())
        servers = [
            await stack.enter_async_context(_serving(*common, *flags))
            for flags in (("--no-observe",), tracing)
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())
        rates: dict[_Server, list[float]] = {server: [] for server in servers}
        for server in servers:
            await _round(http, server)
        pids = _exporter_of(servers[1].pid), servers[1].pid
        before = list(map(_cpu_s, pids))
        for number in range(rounds):
            for server in servers[:: 1 if number % 2 else -1]:
                rates[server].append(await _round(http, server))
        exporter_s, gateway_s = (_cpu_s(pid) - s for pid, s in zip(pids, before, strict=True))
    without, observed = rates.values()
    loss = median(1 - one / other for one, other in zip(observed, without, strict=True))
    return Cost(median(without), median(observed), loss, exporter_s / gateway_s)


async def _round(http: aiohttp.ClientSession, server: _Server) -> float:
    async def stream(number: int) -> None:
        body = {"prompt": f"Count from {number}.", "max_tokens": TOKENS, "ignore_eos": True}
        async with http.post(f"{server.url}/v1/completions", json=body | {"stream": True}) as reply:
            if not (await reply.read()).endswith(b"[DONE]\n\n"):
                raise CommandError(f"A stream failed, with status {reply.status}.")

    began = _cpu_s(server.pid)
    await asyncio.gather(*map(stream, range(STREAMS)))
    await asyncio.sleep(0.15)  # Its last events are still on their way.
    return STREAMS * TOKENS / (_cpu_s(server.pid) - began)


@asynccontextmanager
async def _serving(*arguments: str) -> AsyncIterator[_Server]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvferry", "serve", *arguments, stderr=asyncio.subprocess.PIPE
    )
    assert process.stderr
    try:
        last = ""
        while not (found := re.search(r"Serving .* at (http\S+)", last)):
            if not (line := await process.stderr.readline()):
                raise CommandError(f"The server didn't start. {last.strip()}")
            last = line.decode(errors="replace")
        yield _Server(found[1], process.pid)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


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


def _cpu_s(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def _exporter_of(server: int) -> int:
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    return next(int(c) for c in children if b"Traces" in Path(f"/proc/{c}/cmdline").read_bytes())

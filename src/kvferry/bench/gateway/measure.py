"""The parts of `bench gateway`. Contenders take turns, and a ratio is of one round's figures."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from kvferry.bench.gateway.clients import (
    APIS,
    CHAT,
    MODEL_NAME,
    Api,
    first_token_s,
    heavy_bodies,
    never_reading,
    send,
    stream,
    worst_gap_s,
)
from kvferry.bench.gateway.flood import FloodResult, flood, largest_bodies
from kvferry.bench.gateway.turns import TurnCost, turn_cost
from kvferry.bench.harness import medians, take_turns
from kvferry.bench.processes import children_of, cpu_s, peak_resident_bytes
from kvferry.bench.servers import RunningServer, free_port, other_server, sim_server
from kvferry.processes import start_command, start_module
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

Pace = dict[str, float]
"""How long a step takes, in kvferry's sim engine and in the routers' stub alike."""

ROUTERS = {
    "vllm-router": ("vllm-router",),
    "sglang-router": ("python", "-m", "sglang_router.launch_router"),
}
"""Each router's command, within the bin folder of their Python environment."""

_START_S = 90
_TOKENS = 256
_PACE = {"base_ms": 10, "sequence_ms": 0.05}
_INSTANT = {"base_ms": 0.0, "sequence_ms": 0.0}
_FIRST_TOKENS_A_TURN = 200
_PAUSES_S = {"back to back": 0.0, "after a pause": 0.002}
"""An idle processor's caches go cold, which slows Python several times."""
_LAST_EVENTS_S = 0.15
_DEFAULT_BATCH = "--max-num-seqs", "256", "--max-num-batched-tokens", "2048"
"""A GPU's defaults. With thousands of sequences, one step alone would take over 200 ms."""
_API_STREAMS = 96
_TURNS_A_ROUND = 3


@dataclass(frozen=True)
class Throughput:
    streams: int
    chunks_per_cpu_s: dict[str, float]
    share: float | None
    """kvferry's rate, as a share of the faster router's."""


@dataclass(frozen=True)
class ApiThroughput:
    chunks_per_cpu_s: float
    share: float
    """Of chat's rate."""


@dataclass(frozen=True)
class ClientCost:
    cpu_s: float
    added_mb: float


class GatewayBench:
    def __init__(self, routers: Path | None, rounds: int) -> None:
        self._routers = routers
        self._rounds = rounds

    async def throughput(self, counts: list[int]) -> list[Throughput]:
        async with self._contenders(_PACE) as servers:
            del servers["stub"]
            for server in servers.values():
                await _chunks_per_cpu_s(256, server)
            rows = []
            for count in counts:
                rounds = await take_turns(servers, partial(_chunks_per_cpu_s, count), self._rounds)
                shares = (one["kvferry"] / max(map(one.__getitem__, ROUTERS)) for one in rounds)
                share = median(shares) if self._routers else None
                rows.append(Throughput(count, medians(rounds, servers), share))
        return rows

    async def api_throughput(self, most_streams: int) -> dict[str, ApiThroughput]:
        count = min(_API_STREAMS, most_streams)
        async with _kvferry(_PACE) as server:
            turn = partial(_chunks_per_cpu_s, count, server)
            await turn(CHAT)
            rounds = await take_turns(APIS, turn, self._rounds)
        return {
            name: ApiThroughput(rate, median(one[name] / one["chat"] for one in rounds))
            for name, rate in medians(rounds, APIS).items()
        }

    async def turn_cost(self) -> TurnCost:
        flags = "--max-model-len", "200000", "--tool-call-parser", "hermes"
        async with _kvferry(_INSTANT, *flags) as server:
            return await turn_cost(server.client, _TURNS_A_ROUND * self._rounds)

    async def added_to_first_token_ms(self) -> dict[str, dict[str, float]]:
        """Over the stub's own, with steps that take no time. So kvferry's includes its instance."""
        added = {}
        async with self._contenders(_INSTANT) as servers:
            for arrivals, pause_s in _PAUSES_S.items():
                rounds = await take_turns(servers, partial(_first_token_ms, pause_s), self._rounds)
                added[arrivals] = {
                    name: median(one[name] - one["stub"] for one in rounds)
                    for name in servers
                    if name != "stub"
                }
        return added

    async def worst_gaps_ms(self) -> dict[str, float]:
        """A stream's worst gap, while the server takes in each kind of huge request."""
        flags = "--max-model-len", "200000", "--max-num-batched-tokens", "512"
        async with _kvferry(_PACE, *flags) as server:
            works = {"nothing else": partial(asyncio.sleep, 1.0)} | {
                name: partial(send, server.client, body) for name, body in heavy_bodies().items()
            }
            return {
                name: 1000
                * median([await worst_gap_s(server.client, work()) for _ in range(self._rounds)])
                for name, work in works.items()
            }

    async def floods(self, duration_s: float, context: int) -> dict[str, FloodResult]:
        """One shape after another on the same server, so each peak includes the earlier shapes."""
        flags = "--max-model-len", str(context), *_DEFAULT_BATCH
        async with _kvferry(_PACE, *flags) as server:
            return {
                name: await flood(server, route, body, duration_s)
                for name, (route, body) in largest_bodies(context).items()
            }

    async def client_cost(self, clients: int, *, reading: bool) -> ClientCost:
        """What the clients cost a new server, until all their answers have been generated."""
        flags = "--write-timeout-s", "3600"
        async with _kvferry(_PACE, *flags) as server, AsyncExitStack() as stack:
            await _chunks_per_cpu_s(1, server)
            began, memory = cpu_s(server.pid), peak_resident_bytes(server.pid)
            if reading:
                await _chunks_per_cpu_s(clients, server)
            else:
                await stack.enter_async_context(never_reading(server.client.url, clients, _TOKENS))
                await _until_idle(server)
            added = peak_resident_bytes(server.pid) - memory
            return ClientCost(cpu_s(server.pid) - began, added / 1e6)

    @asynccontextmanager
    async def _contenders(self, pace: Pace) -> AsyncIterator[dict[str, RunningServer]]:
        async with AsyncExitStack() as stack:
            start = stack.enter_async_context
            servers = {"kvferry": await start(_kvferry(pace)), "stub": await start(_stub(pace))}
            if self._routers:
                for name in ROUTERS:
                    servers[name] = await start(_router(name, self._routers, servers["stub"]))
            yield servers


def _kvferry(pace: Pace, *flags: str) -> AbstractAsyncContextManager[RunningServer]:
    sizes = "--instances", "1", "--max-num-seqs", "4096", "--max-num-batched-tokens", "65536"
    return sim_server("--served-model-name", MODEL_NAME, *sizes, *flags, profile=pace)


def _stub(pace: Pace) -> AbstractAsyncContextManager[RunningServer]:
    arguments = map(str, (port := free_port(), pace["base_ms"], pace["sequence_ms"]))
    start = partial(start_module, "kvferry.bench.gateway.stub", *arguments)
    return other_server("The stub", start, port, first_token_s, _START_S)


@asynccontextmanager
async def _router(name: str, folder: Path, upstream: RunningServer) -> AsyncIterator[RunningServer]:
    (program, *arguments), port = ROUTERS[name], free_port()
    flags = {
        "--host": LOOPBACK,
        "--port": port,
        "--worker-urls": upstream.client.url,
        "--policy": "round_robin",
        "--prometheus-host": LOOPBACK,
        "--prometheus-port": free_port(),
        "--log-level": "error",  # kvferry logs no line for a request either.
    }
    arguments += [str(word) for flag in flags.items() for word in flag]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # It would look for the stub's tokenizer.
    start = partial(start_command, str(folder / "bin" / program), *arguments, environment=offline)
    async with other_server(name, start, port, first_token_s, _START_S) as watchdog:
        (router,) = children_of(watchdog.pid)
        yield replace(watchdog, pid=router)


async def _chunks_per_cpu_s(count: int, server: RunningServer, api: Api = CHAT) -> float:
    began = cpu_s(server.pid)
    streams = await asyncio.gather(*(stream(server.client, _TOKENS, api) for _ in range(count)))
    await asyncio.sleep(_LAST_EVENTS_S)
    if max(one.first_token_at for one in streams) > min(one.ended_at for one in streams):
        raise CommandError(f"{server.name} didn't have all of {count} streams open at once.")
    return sum(one.chunks for one in streams) / (cpu_s(server.pid) - began)


async def _first_token_ms(pause_s: float, server: RunningServer) -> float:
    times = []
    for _ in range(_FIRST_TOKENS_A_TURN):
        times.append(await first_token_s(server.client))
        await asyncio.sleep(pause_s)
    return median(times) * 1000


async def _until_idle(server: RunningServer) -> None:
    is_busy = True
    while is_busy:
        await asyncio.sleep(2)
        cluster = await server.client.call("/admin/instances")
        is_busy = cluster["queued"] or any(one["running"] for one in cluster["instances"])

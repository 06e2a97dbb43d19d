"""The parts of `bench gateway`. Contenders take turns, and a ratio is of one round's figures."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp

from kvferry.bench.gateway import contenders
from kvferry.bench.gateway.clients import (
    first_token_s,
    heavy_bodies,
    never_reading,
    send,
    stream,
    worst_gap_s,
)
from kvferry.bench.gateway.contenders import ROUTERS, Contender, Pace
from kvferry.bench.gateway.flood import Flooded, flood, largest_bodies
from kvferry.bench.processes import cpu_s, peak_resident_bytes
from kvferry.protocol.errors import CommandError

TOKENS = 256
PACE = Pace(base_ms=10, sequence_ms=0.05)

_FIRST_TOKENS_A_TURN = 200
_PAUSES_S = {"back to back": 0.0, "after a pause": 0.002}
"""An idle processor's caches go cold, which slows Python several times."""
_LAST_EVENTS_S = 0.15


class Throughput(NamedTuple):
    streams: int
    chunks_per_cpu_s: dict[str, float]
    share: float | None
    """kvferry's, of the faster router's."""


class Burden(NamedTuple):
    cpu_s: float
    added_mb: float


class Bench:
    def __init__(self, model: str, routers: Path | None, rounds: int) -> None:
        self._model = model
        self._routers = routers
        self._rounds = rounds

    async def throughput(self, counts: list[int]) -> list[Throughput]:
        async with self._field(PACE) as (http, field):
            del field["stub"]
            for contender in field.values():
                await _chunks_per_cpu_s(http, 256, contender)
            rows = []
            for count in counts:
                rounds = await self._take_turns(field, partial(_chunks_per_cpu_s, http, count))
                rates = {name: median(one[name] for one in rounds) for name in field}
                shares = (one["kvferry"] / max(map(one.__getitem__, ROUTERS)) for one in rounds)
                rows.append(Throughput(count, rates, median(shares) if self._routers else None))
        return rows

    async def added_to_first_token_ms(self) -> dict[str, dict[str, float]]:
        """Over the stub's own, with steps that take no time. So kvferry's includes its instance."""
        added = {}
        async with self._field(Pace(0, 0)) as (http, field):
            for arrivals, pause_s in _PAUSES_S.items():
                rounds = await self._take_turns(field, partial(_first_token_ms, http, pause_s))
                added[arrivals] = {
                    name: median(one[name] - one["stub"] for one in rounds)
                    for name in field
                    if name != "stub"
                }
        return added

    async def worst_gaps_ms(self) -> dict[str, float]:
        """Of a stream, while the server takes in another request."""
        flags = "--max-model-len", "200000", "--max-num-batched-tokens", "512"
        async with contenders.kvferry(self._model, PACE, *flags) as server, _client() as http:
            works = {"nothing else": partial(asyncio.sleep, 1.0)} | {
                name: partial(send, http, server.url, body) for name, body in heavy_bodies().items()
            }
            return {
                name: 1000
                * median([await worst_gap_s(http, server.url, work()) for _ in range(self._rounds)])
                for name, work in works.items()
            }

    async def floods(self, duration_s: float, context: int) -> dict[str, Flooded]:
        """One shape after another on the same server, so the peak is of all so far."""
        flags = "--max-model-len", str(context), "--max-num-batched-tokens", "8192"
        async with contenders.kvferry(self._model, PACE, *flags) as server, _client() as http:
            return {
                name: await flood(http, server, route, body, duration_s)
                for name, (route, body) in largest_bodies(context).items()
            }

    async def burden(self, clients: int, *, reading: bool) -> Burden:
        """On a new server, until all the answers have been generated."""
        flags = "--write-timeout-s", "3600"
        async with contenders.kvferry(self._model, PACE, *flags) as server, _client() as http:
            await _chunks_per_cpu_s(http, 1, server)
            began, memory = cpu_s(server.pid), peak_resident_bytes(server.pid)
            async with AsyncExitStack() as stack:
                if reading:
                    await _chunks_per_cpu_s(http, clients, server)
                else:
                    await stack.enter_async_context(never_reading(server.url, clients, TOKENS))
                    await _until_idle(http, server)
                added = peak_resident_bytes(server.pid) - memory
                return Burden(cpu_s(server.pid) - began, added / 1e6)

    @asynccontextmanager
    async def _field(
        self, pace: Pace
    ) -> AsyncIterator[tuple[aiohttp.ClientSession, dict[str, Contender]]]:
        async with AsyncExitStack() as stack:
            start = stack.enter_async_context
            field = {"kvferry": await start(contenders.kvferry(self._model, pace))}
            field["stub"] = stub = await start(contenders.stub(pace))
            if self._routers:
                for name in ROUTERS:
                    field[name] = await start(contenders.router(name, self._routers, stub.url))
            yield await start(_client()), field

    async def _take_turns(
        self, field: dict[str, Contender], turn: Callable[[Contender], Awaitable[float]]
    ) -> list[dict[str, float]]:
        names = list(field)
        return [
            {name: await turn(field[name]) for name in names[:: 1 if number % 2 else -1]}
            for number in range(self._rounds)
        ]


def _client() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_read=120)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def _chunks_per_cpu_s(http: aiohttp.ClientSession, count: int, server: Contender) -> float:
    began = cpu_s(server.pid)
    streams = await asyncio.gather(*(stream(http, server.url, TOKENS) for _ in range(count)))
    await asyncio.sleep(_LAST_EVENTS_S)
    if max(one.first_token_at for one in streams) > min(one.ended_at for one in streams):
        raise CommandError(f"{server.name} didn't have all of {count} streams open at once.")
    return sum(one.chunks for one in streams) / (cpu_s(server.pid) - began)


async def _first_token_ms(http: aiohttp.ClientSession, pause_s: float, server: Contender) -> float:
    times = []
    for _ in range(_FIRST_TOKENS_A_TURN):
        times.append(await first_token_s(http, server.url))
        await asyncio.sleep(pause_s)
    return median(times) * 1000


async def _until_idle(http: aiohttp.ClientSession, server: Contender) -> None:
    is_busy = True
    while is_busy:
        await asyncio.sleep(2)
        async with http.get(f"{server.url}/admin/instances") as reply:
            cluster = await reply.json()
        is_busy = cluster["queued"] or any(one["running"] for one in cluster["instances"])

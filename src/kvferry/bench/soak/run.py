"""A soak from start to end: warm-up, a rest, the long part, another rest, and shutdown."""

import asyncio
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from random import Random

import aiohttp

from kvferry.bench.processes import Served, descendants_of, open_files, own_bytes
from kvferry.bench.soak import mix, plan
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.faults import Faults
from kvferry.bench.soak.servers import CALM_FLAGS, SoakSite, sim_server, soaked_flags, stop
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.verdict import (
    Findings,
    Use,
    grown_files,
    left_at_rest,
    members_of,
    own_files,
)
from kvferry.protocol.errors import CommandError, first_of
from kvferry.protocol.types import Reason

log = logging.getLogger(__name__)

_WARM_UP_SHARE = 1 / 3
_MOST_OPEN = 200
"""Further requests wait, so that a slow machine gets fewer and not an endless queue."""
_FILLERS_AT_ONCE = 8
_HEAL_S = 60.0
"""For a replacement's longest back-off, and its start."""
_RELEASE_S = 5.0
"""Less than a lease lasts, so that blocks which only its deadline frees are found."""
_IDLE_CONNECTION_S = 65.0
"""By then, instances have closed the TCP connections that they kept after a failed copy."""
_POLL_S = 0.2
_LOOKS = 4


async def soak(
    model: str, load: LoadSettings, cluster: ClusterSettings, advance: Callable[[int], None]
) -> Findings:
    """`advance` hears how many seconds of load have passed."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-soak-")))
        site = SoakSite(folder)
        log.info("Starting the cluster, and a calm server to compare its answers with")
        flags = soaked_flags(cluster, site)
        served = await stack.enter_async_context(sim_server(model, site.temporary, *flags))
        calm = await stack.enter_async_context(sim_server(model, folder, *CALM_FLAGS))
        # No connection outlives its request, so that open files can be counted at rest.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        clients = SoakClient(http, served.url), SoakClient(http, calm.url)
        return await _Soak(load, cluster, site, served, *clients, advance).run()


class _Soak:
    def __init__(
        self,
        load: LoadSettings,
        cluster: ClusterSettings,
        site: SoakSite,
        served: Served,
        client: SoakClient,
        calm: SoakClient,
        advance: Callable[[int], None],
    ) -> None:
        self._load = load
        self._cluster = cluster
        self._site = site
        self._served = served
        self._pid = served.process.pid
        self._client = client
        self._calm = calm
        self._advance = advance
        self._found = Findings()
        self._faults = Faults(client, self._pid, cluster.unit_size, self._found)
        self._orders = mix.orders(load.seed, load.rate)
        self._longest_queue = 0
        self._before = Counter[tuple[str, ...]]()

    async def run(self) -> Findings:
        found = self._found
        try:
            await self._play()
        except* CommandError as group:
            found.cut_short_by = str(first_of(group))
        finally:
            self._faults.thaw_all()
        self._site.note_processes(self._pid)
        found.exit_code = await stop(self._served)
        found.left_after_exit = self._site.left_behind()
        found.logged_errors = self._site.logged_errors()
        return found

    async def _play(self) -> None:
        found, end_s = self._found, self._load.duration_s
        await self._fill()
        self._before = await self._client.metrics()
        log.info("Soaking for %g s, with seed %d", end_s, self._load.seed)
        await self._part(0, 0.0, end_s * _WARM_UP_SHARE)
        await self._rest()
        found.early = await self._measure()
        await self._part(1, end_s * _WARM_UP_SHARE, end_s)
        await self._rest()

        async def measure_late() -> list[str]:
            found.late = await self._measure()
            return grown_files(found)

        await _until_none(measure_late, _IDLE_CONNECTION_S)
        self._note_metrics(await self._metrics())

    async def _fill(self) -> None:
        fillers = iter(mix.fillers(self._cluster.gateways))

        async def send_some() -> None:
            for filler in fillers:
                if error := (await self._client.send(filler)).error:
                    raise CommandError(f"A request failed before any fault: {error}")

        async with asyncio.TaskGroup() as group:
            for _ in range(_FILLERS_AT_ONCE):
                group.create_task(send_some())

    async def _part(self, number: int, from_s: float, to_s: float) -> None:
        seed, until = self._load.seed, time.monotonic() + to_s - from_s
        async with asyncio.TaskGroup() as group:
            group.create_task(self._send_orders(until))
            group.create_task(self._faults.inflict(plan.faults(seed, number), until))
            group.create_task(self._faults.migrate(Random(f"migrations {seed} {number}"), until))
            while (left_s := until - time.monotonic()) > 0:
                self._advance(int(to_s - left_s))
                self._site.note_processes(self._pid)
                queued = (await self._client.get("instances"))["queued"]
                self._longest_queue = max(self._longest_queue, queued)
                await asyncio.sleep(1)

    async def _send_orders(self, until: float) -> None:
        room, due = asyncio.Semaphore(_MOST_OPEN), time.monotonic()
        async with asyncio.TaskGroup() as group:
            for order in self._orders:
                if max(due := due + order.gap_s, time.monotonic()) > until:
                    return
                await asyncio.sleep(due - time.monotonic())
                await room.acquire()
                group.create_task(self._check(order)).add_done_callback(lambda _: room.release())

    async def _check(self, order: mix.Order) -> None:
        got = await self._client.send(order)
        undisturbed = await self._calm.send(order.undisturbed())
        if undisturbed.error:
            raise CommandError(f"A request failed on the calm server: {undisturbed.error}")
        self._found.count(order, got, undisturbed)

    async def _rest(self) -> None:
        """Wait for the cluster to be whole and then empty."""
        instances = plan.UNITS * self._cluster.unit_size
        await self._faults.scale_to(plan.UNITS)
        left = await _until_none(self._faults.unhealed, _HEAL_S)

        async def look() -> list[str]:
            status = await self._client.get("instances")
            live = (await self._client.get("requests"))["requests"]
            return left_at_rest(status, live, instances, descendants_of(self._pid))

        self._found.left_at_rest += left + await _until_none(look, _RELEASE_S)
        await self._faults.note_deaths()

    async def _measure(self) -> dict[str, Use]:
        """The fewest files of a few looks, as our last connection may still be closing."""
        status, uses = await self._client.get("instances"), dict[str, Use]()
        names = {m["pid"]: m["id"] for m in members_of(status) if m["pid"]} | {self._pid: "server"}
        gateways = {names.get(gateway["pid"]) for gateway in status["gateways"]}
        ended = sum(n for key, n in (await self._metrics()).items() if key[0] == "requests_total")
        fillers = mix.fillers_left(ended, len(gateways))
        for _ in range(_LOOKS):
            await asyncio.sleep(_POLL_S)
            memory, files = {}, {}
            for pid, name in names.items():
                with suppress(OSError):  # A death is reported elsewhere.
                    memory[name], files[name] = own_bytes(pid), open_files(pid)
            for name, count in own_files(files).items():
                if name not in uses or count <= uses[name].files:
                    uses[name] = Use(memory[name], count, fillers * (name in gateways))
        return uses

    async def _metrics(self) -> Counter[tuple[str, ...]]:
        """Without the fillers' share."""
        return await self._client.metrics() - self._before

    def _note_metrics(self, metrics: Counter[tuple[str, ...]]) -> None:
        moves = {reason: metrics["migrations_total", "completed", reason] for reason in Reason}
        self._found.moves = {str(reason): count for reason, count in moves.items() if count}
        self._found.pressure = {
            "longest queue": self._longest_queue,
            "preemptions": metrics["preemptions_total",],
            "cancelled": metrics["requests_total", "cancelled"],
        }


async def _until_none(look: Callable[[], Awaitable[list[str]]], limit_s: float) -> list[str]:
    """What is still there after that time."""
    deadline = time.monotonic() + limit_s
    while (left := await look()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    return left

"""A soak from start to end: warm-up, a rest, the long part, another rest, and shutdown."""

import asyncio
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from random import Random

from kvferry.bench.processes import descendants_of, open_files, own_bytes
from kvferry.bench.servers import RunningServer, shut_down
from kvferry.bench.soak import mix, plan
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.faults import Faults
from kvferry.bench.soak.servers import Footprint, reference_server, soaked_server
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.verdict import (
    Findings,
    ResourceUse,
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
"""Long enough for a replacement's longest back-off, and its start."""
_RELEASE_S = 5.0
"""Less than a lease lasts, so that blocks which only its deadline frees are found."""
_IDLE_CONNECTION_S = 65.0
"""By then, instances have closed the TCP connections that they kept after a failed copy."""
_POLL_S = 0.2
_SAMPLES = 4


async def run_soak(
    load: LoadSettings, cluster: ClusterSettings, advance: Callable[[int], None]
) -> Findings:
    """`advance` is told how many seconds of load have passed."""
    with tempfile.TemporaryDirectory(prefix="kvferry-soak-") as folder:
        footprint = Footprint(Path(folder))
        log.info("Starting the cluster, and a reference server to compare its answers with")
        async with (
            soaked_server(cluster, footprint) as server,
            reference_server(folder) as reference,
        ):
            return await _Soak(load, cluster, footprint, server, reference, advance).run()


class _Soak:
    def __init__(
        self,
        load: LoadSettings,
        cluster: ClusterSettings,
        footprint: Footprint,
        server: RunningServer,
        reference: RunningServer,
        advance: Callable[[int], None],
    ) -> None:
        self._load = load
        self._cluster = cluster
        self._footprint = footprint
        self._process = server.process
        self._pid = server.pid
        self._client = SoakClient(server.client)
        self._reference = SoakClient(reference.client)
        self._advance = advance
        self._found = Findings()
        self._faults = Faults(self._client, self._pid, cluster.unit_size, self._found)
        self._requests = mix.requests(load.seed, load.rate)
        self._longest_queue = 0
        self._before = Counter[tuple[str, ...]]()

    async def run(self) -> Findings:
        found = self._found
        try:
            await self._run_phases()
        except* CommandError as group:
            found.cut_short_by = str(first_of(group))
        finally:
            self._faults.thaw_all()
        self._footprint.note_processes(self._pid)
        found.exit_code = await shut_down(self._process)
        found.left_after_exit = self._footprint.left_behind()
        found.logged_errors = self._footprint.logged_errors()
        return found

    async def _run_phases(self) -> None:
        found, end_s = self._found, self._load.duration_s
        await self._fill()
        self._before = await self._client.metrics()
        log.info("Soaking for %g s, with seed %d", end_s, self._load.seed)
        await self._load_with_faults(0, 0.0, end_s * _WARM_UP_SHARE)
        await self._rest()
        found.early = await self._measure()
        await self._load_with_faults(1, end_s * _WARM_UP_SHARE, end_s)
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

    async def _load_with_faults(self, number: int, from_s: float, to_s: float) -> None:
        seed, until = self._load.seed, time.monotonic() + to_s - from_s
        async with asyncio.TaskGroup() as group:
            group.create_task(self._send_requests(until))
            group.create_task(self._faults.inject(plan.faults(seed, number), until))
            group.create_task(self._faults.migrate(Random(f"migrations {seed} {number}"), until))
            while (left_s := until - time.monotonic()) > 0:
                self._advance(int(to_s - left_s))
                self._footprint.note_processes(self._pid)
                queued = (await self._client.get("instances"))["queued"]
                self._longest_queue = max(self._longest_queue, queued)
                await asyncio.sleep(1)

    async def _send_requests(self, until: float) -> None:
        slots, due = asyncio.Semaphore(_MOST_OPEN), time.monotonic()
        async with asyncio.TaskGroup() as group:
            for request in self._requests:
                if max(due := due + request.gap_s, time.monotonic()) > until:
                    return
                await asyncio.sleep(due - time.monotonic())
                await slots.acquire()
                group.create_task(self._check(request)).add_done_callback(lambda _: slots.release())

    async def _check(self, request: mix.PlannedRequest) -> None:
        got = await self._client.send(request)
        undisturbed = await self._reference.send(request.undisturbed())
        if undisturbed.error:
            raise CommandError(f"A request failed on the reference server: {undisturbed.error}")
        self._found.count(request, got, undisturbed)

    async def _rest(self) -> None:
        """Wait for the cluster to be whole and then empty."""
        instances = plan.UNITS * self._cluster.unit_size
        await self._faults.scale_to(plan.UNITS)
        left = await _until_none(self._faults.unhealed, _HEAL_S)

        async def leftovers() -> list[str]:
            status = await self._client.get("instances")
            live = (await self._client.get("requests"))["requests"]
            return left_at_rest(status, live, instances, descendants_of(self._pid))

        self._found.left_at_rest += left + await _until_none(leftovers, _RELEASE_S)
        await self._faults.note_deaths()

    async def _measure(self) -> dict[str, ResourceUse]:
        """The fewest files of a few samples, as our last connection may still be closing."""
        status, uses = await self._client.get("instances"), dict[str, ResourceUse]()
        names = {m["pid"]: m["id"] for m in members_of(status) if m["pid"]} | {self._pid: "server"}
        gateways = {names.get(gateway["pid"]) for gateway in status["gateways"]}
        ended = sum(n for key, n in (await self._metrics()).items() if key[0] == "requests_total")
        fillers = mix.fillers_left(ended, len(gateways))
        for _ in range(_SAMPLES):
            await asyncio.sleep(_POLL_S)
            memory, files = {}, {}
            for pid, name in names.items():
                with suppress(OSError):  # A death is reported elsewhere.
                    memory[name], files[name] = own_bytes(pid), open_files(pid)
            for name, count in own_files(files).items():
                if name not in uses or count <= uses[name].files:
                    uses[name] = ResourceUse(memory[name], count, fillers * (name in gateways))
        return uses

    async def _metrics(self) -> Counter[tuple[str, ...]]:
        """The server's metrics, without the fillers' share."""
        return await self._client.metrics() - self._before

    def _note_metrics(self, metrics: Counter[tuple[str, ...]]) -> None:
        moves = {reason: metrics["migrations_total", "completed", reason] for reason in Reason}
        self._found.moves = {str(reason): count for reason, count in moves.items() if count}
        self._found.pressure = {
            "longest queue": self._longest_queue,
            "preemptions": metrics["preemptions_total",],
            "cancelled": metrics["requests_total", "cancelled"],
        }


async def _until_none(check: Callable[[], Awaitable[list[str]]], limit_s: float) -> list[str]:
    """Repeat `check` until it finds nothing or the time is up, and return its last findings."""
    deadline = time.monotonic() + limit_s
    while (left := await check()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    return left

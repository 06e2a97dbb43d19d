"""A soak from start to end: warm-up, a rest, the long part, another rest, and shutdown."""

import asyncio
import logging
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any

from kvferry.bench.processes import open_files, own_bytes, thread_count
from kvferry.bench.servers import RunningServer
from kvferry.bench.soak import mix, plan
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.cluster import SoakedCluster
from kvferry.bench.soak.served import ServedCluster
from kvferry.bench.soak.servers import Footprint, reference_server, soaked_server
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.standalone.cluster import StandaloneCluster
from kvferry.bench.soak.standalone.roles import soaked_roles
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
            _started(cluster, footprint, Path(folder)) as soaked,
            reference_server(folder) as reference,
        ):
            return await _Soak(load, cluster, footprint, soaked, reference, advance).run()


@asynccontextmanager
async def _started(
    settings: ClusterSettings, footprint: Footprint, folder: Path
) -> AsyncIterator[SoakedCluster[Any]]:
    if settings.standalone:
        async with soaked_roles(settings, footprint, folder) as roles:
            yield StandaloneCluster(roles)
    else:
        async with soaked_server(settings, footprint) as server:
            yield ServedCluster(server, settings)


class _Soak:
    def __init__(
        self,
        load: LoadSettings,
        settings: ClusterSettings,
        footprint: Footprint,
        cluster: SoakedCluster[Any],
        reference: RunningServer,
        advance: Callable[[int], None],
    ) -> None:
        self._load = load
        self._cluster = cluster
        self._footprint = footprint
        self._instances = plan.UNITS * settings.unit_size
        self._client = cluster.client
        self._reference = SoakClient(reference.client)
        self._advance = advance
        self._found = cluster.found
        self._requests = mix.requests(load.seed, load.rate)
        self._longest_queue = 0
        self._fillers_ended = 0

    async def run(self) -> Findings:
        found = self._found
        try:
            await self._run_phases()
        except* CommandError as group:
            found.cut_short_by = str(first_of(group))
        finally:
            self._cluster.thaw_all()
        self._footprint.note_processes(self._cluster.pids())
        found.exit_code = await self._cluster.shut_down()
        found.left_after_exit = self._footprint.left_behind()
        found.logged_errors = self._footprint.logged_errors()
        return found

    async def _run_phases(self) -> None:
        found, end_s = self._found, self._load.duration_s
        rest_s = end_s * self._cluster.warm_up_share
        await self._fill()
        self._fillers_ended = await self._ended()
        before = await self._cluster.metrics()
        log.info("Soaking for %g s, with seed %d", end_s, self._load.seed)
        await self._load_with_faults(0, 0.0, rest_s)
        await self._rest()
        found.early = await self._measure()
        await self._load_with_faults(1, rest_s, end_s)
        await self._rest()

        async def measure_late() -> list[str]:
            found.late = await self._measure()
            return grown_files(found)

        await _until_none(measure_late, _IDLE_CONNECTION_S)
        self._note_metrics(await self._cluster.metrics() - before)

    async def _fill(self) -> None:
        fillers = iter(mix.fillers(self._cluster.filled_gateways))

        async def send_some() -> None:
            for filler in fillers:
                if error := (await self._cluster.filled.send(filler)).error:
                    raise CommandError(f"A request failed before any fault: {error}")

        async with asyncio.TaskGroup() as group:
            for _ in range(_FILLERS_AT_ONCE):
                group.create_task(send_some())

    async def _load_with_faults(self, number: int, from_s: float, to_s: float) -> None:
        seed, until = self._load.seed, time.monotonic() + to_s - from_s
        async with asyncio.TaskGroup() as group:
            group.create_task(self._send_requests(until))
            group.create_task(self._cluster.inject(self._load, number, until))
            group.create_task(self._cluster.migrate(Random(f"migrations {seed} {number}"), until))
            while (left_s := until - time.monotonic()) > 0:
                self._advance(int(to_s - left_s))
                self._footprint.note_processes(self._cluster.pids())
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
        await self._cluster.begin_rest()
        left = await _until_none(self._cluster.unhealed, _HEAL_S)

        async def leftovers() -> list[str]:
            status = await self._client.get("instances")
            live = (await self._client.get("requests"))["requests"]
            return left_at_rest(status, live, self._instances, self._cluster.pids())

        self._found.left_at_rest += left + await _until_none(leftovers, _RELEASE_S)
        await self._cluster.note_deaths()

    async def _measure(self) -> dict[str, ResourceUse]:
        """The fewest files of a few samples, as our last connection may still be closing."""
        status, uses = await self._client.get("instances"), dict[str, ResourceUse]()
        names, gateways = self._cluster.judged(status), {g["pid"] for g in status["gateways"]}
        ended = await self._ended() - self._fillers_ended
        fillers = mix.fillers_left(ended, self._cluster.filled_gateways)
        for _ in range(_SAMPLES):
            await asyncio.sleep(_POLL_S)
            files = {}
            for pid in filter(None, {member["pid"] for member in members_of(status)} | {*names}):
                with suppress(OSError):  # A death is reported elsewhere.
                    files[pid] = open_files(pid)
            for pid, count in own_files(files).items():
                if (name := names.get(pid)) and (name not in uses or count <= uses[name].files):
                    with suppress(OSError):
                        left = fillers * (pid in gateways)
                        uses[name] = ResourceUse(own_bytes(pid), count, left, thread_count(pid))
        return uses

    async def _ended(self) -> int:
        """How many choices have ended at the gateways that got fillers."""
        metrics = await self._cluster.filled.metrics()
        return sum(count for key, count in metrics.items() if key[0] == "requests_total")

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

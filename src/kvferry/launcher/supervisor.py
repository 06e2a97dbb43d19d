"""Hosts the `Controller` over real processes, and is the far end of every role's control calls."""

import asyncio
import logging
import math
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import msgspec

from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher import controller as c
from kvferry.launcher.cluster_config import ClusterConfig
from kvferry.launcher.runtime import Location, Process, Runtime
from kvferry.launcher.units import (
    Incarnation,
    Lifecycle,
    Member,
    RestartPolicy,
    RoleName,
    UnitState,
)
from kvferry.observe.bus import EventBus
from kvferry.observe.records_file import RecordsFile
from kvferry.protocol import control
from kvferry.protocol.actions import Action
from kvferry.protocol.errors import CallError, CommandError, UsageError
from kvferry.protocol.messages import Hello
from kvferry.rpc.addresses import LOOPBACK

log = logging.getLogger(__name__)

AdminHandler = Callable[[control.Call], Awaitable[Any]]

_LOADS_WAIT_S = 1.0
_PROGRESS_S = 10.0


@dataclass
class _Running:
    """What the supervisor holds for a unit's current incarnation."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    deaths: dict[str, str] = field(default_factory=dict)
    rendezvous: dict[str, bytes] = field(default_factory=dict)


class Supervisor:
    def __init__(
        self, config: ClusterConfig, runtime: Runtime, records: RecordsFile | None
    ) -> None:
        settings = config.settings
        serials = (f"{serial:04x}" for serial in count(secrets.randbelow(0xF000)))
        self.controller = c.Controller(
            settings.scheduling, serials, settings.cluster.startup_timeout_s
        )
        self.config = config
        self.runtime = runtime
        self.bus = EventBus(settings.observing, records)
        self.channel = config.rpc.control_channel(self._handle, self._on_link)
        self.cordons: set[Location] = set()
        self.assignments: dict[UnitState, list[DeviceAssignment]] = {}
        self.processes: dict[str, Process] = {}
        self.urls: dict[str, str] = {}
        """Those of the gateways."""
        self.loads = control.Loads()
        """The last that the scheduler gave."""
        self._records = records
        self._running: dict[UnitState, _Running] = {}
        self._tasks = asyncio.TaskGroup()
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._is_running = False

    async def run(self, admin: AdminHandler) -> None:
        """Until cancelled. Raises if a process fails before the cluster has first been ready."""
        self._admin, settings, rpc = admin, self.config.settings, self.config.rpc
        async with self.channel.transport.listen(rpc.listen_address()) as address, self._tasks:
            self.config = replace(self.config, rpc=replace(rpc, supervisor=address))
            reason, now = "the server is starting", time.monotonic()
            if not self.controller.units:
                self.controller.add("scheduler", 1, reason, now)
                for _ in range(settings.cluster.gateways):
                    self.controller.add("gateway", 1, reason, now)
            assignments, size = self.config.plan.assignments, settings.size.unit_size
            for first in range(0, len(assignments), size):
                self.add_unit(assignments[first : first + size], reason)
            try:
                self._is_running = True
                self.reconcile()
                await asyncio.Event().wait()
            finally:
                self._is_running = False

    def embed(self, role: RoleName) -> str:
        """Returns the id of a role that is to run in this process."""
        (member,) = self.controller.add(role, 1, None, time.monotonic()).members
        self.processes[member.id] = Process(
            member.id, self.config.rpc.host or LOOPBACK, os.getpid()
        )
        return member.id

    def add_unit(self, assignments: list[DeviceAssignment], reason: str) -> UnitState:
        is_upstream = bool(assignments[0].upstream)
        unit = self.controller.add(
            "instance", len(assignments), reason, time.monotonic(), is_upstream
        )
        self.assignments[unit] = assignments
        return unit

    def reconcile(self) -> None:
        """Call it after any change to the controller."""
        if self._timer:
            self._timer.cancel()
        if not self._is_running:
            return
        for action in self.controller.reconcile(now := time.monotonic()):
            self._perform(action)
        if (wake_at := self.controller.wake_at) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(wake_at - now, self.reconcile)
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        self.reconcile()
        while not condition():
            await self._changed.wait()

    async def until_replaced(self, unit: UnitState) -> None:
        """Or until it is removed."""
        old = unit.members[0].id
        await self.until(lambda: not self.controller.find(old))

    def taken_assignments(self) -> list[DeviceAssignment]:
        return [a for unit in self.controller.units for a in self.assignments.get(unit, ())]

    def connected(self, *roles: RoleName) -> list[str]:
        return [member.id for _, member in self.controller.members(*roles) if member.is_connected]

    async def update_loads(self) -> bool:
        """Returns whether the scheduler replied."""
        for scheduler in self.connected("scheduler"):
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_LOADS_WAIT_S):
                    reply = await self.channel.call(scheduler, control.GetLoads())
                self.loads = msgspec.convert(reply, control.Loads)
                return True
        return False

    async def flush(self, limit_s: float, *, writes: bool = False) -> None:
        """Have every process report its events so far. One that is frozen is left out."""
        ids = self.connected("gateway", "instance")
        await asyncio.gather(*(self._try_call(id, control.Flush(writes), limit_s) for id in ids))

    async def call_gateways(self, call: control.Call) -> list[Any]:
        """A gateway that dies meanwhile gives None."""
        return await asyncio.gather(*(self._try_call(id, call) for id in self.connected("gateway")))

    async def close_gateways(self, limit_s: float | None) -> None:
        for unit, _ in self.controller.members("gateway"):
            unit.restart_policy = RestartPolicy.NEVER
        await self.call_gateways(control.Close(limit_s))

    def _perform(self, action: Action) -> None:
        match action:
            case c.Publish(membership):
                for id in self.connected("scheduler", "gateway"):
                    self.channel.notify(id, membership)
            case c.LogEvent(kind, subject, reason, replaces):
                where = self._where(subject) if kind == "ready" else ""
                self.bus.record(kind, subject, reason + where, replaces=replaces)
            case c.StartUnit(unit):
                self._running[unit] = _Running()
                self._tasks.create_task(self._run_unit(unit))
            case c.StopUnit(unit):
                self._running[unit].stop.set()
            case c.Died(id, cause) if found := self.controller.find(id):
                self._running[found[0]].deaths[id] = cause
            case c.CloseGateway(id):
                self._tasks.create_task(self._close_gateway(id))

    async def _run_unit(self, unit: UnitState) -> None:
        """One incarnation, from its start until it is replaced."""
        running, ids = self._running[unit], [member.id for member in unit.members]
        watching = self._tasks.create_task(self._start_and_watch(unit))
        try:
            await running.stop.wait()
        finally:
            ending = asyncio.create_task(self._end_processes(watching, ids))
            try:
                await asyncio.shield(ending)
            finally:
                await ending  # even if the server stops meanwhile
        for member in unit.members:
            if cause := running.deaths.get(member.id):
                self._record_death(unit, member, cause)
        self.controller.on_stopped(unit, time.monotonic())
        await self.until_replaced(unit)
        for id in ids:
            self.processes.pop(id, None)
            self.urls.pop(id, None)
        if unit not in self.controller.units:
            self._running.pop(unit, None)
            self.assignments.pop(unit, None)

    async def _end_processes(self, watching: asyncio.Task[None], ids: list[str]) -> None:
        if not watching.cancelling():  # A second cancellation would cut its clean-up short.
            watching.cancel()
        await asyncio.wait([watching])
        await asyncio.gather(*(self.processes[id].end() for id in ids if id in self.processes))

    async def _start_and_watch(self, unit: UnitState) -> None:
        def on_waiting(lack: str) -> None:
            self.controller.on_waiting(unit, lack)
            self.reconcile()

        specs = self.config.specs(unit, self.assignments.get(unit, []))
        try:
            processes = await self.runtime.place(specs, self.cordons, on_waiting)
        except OSError as error:  # out of files, memory or processes, which may pass
            if not self.controller.membership.has_been_ready:
                raise CommandError(f"Can't start {specs[0].id}: {error}.") from None
            log.warning("Can't start %s, and will try again: %s", specs[0].id, error)
            self._running[unit].stop.set()
            return
        self.processes |= {process.id: process for process in processes}
        self.controller.on_started(unit, time.monotonic())
        self.reconcile()
        await asyncio.gather(_log_progress(unit.current), *map(self._watch, processes))

    async def _watch(self, process: Process) -> None:
        self.controller.on_death(process.id, await process.wait(), time.monotonic())
        self.reconcile()

    def _record_death(self, unit: UnitState, member: Member, cause: str) -> None:
        """Until the cluster has first been ready, a death ends the server."""
        process, where = self.processes[member.id], self._where(member.id)
        code, lines = process.exit_code, tuple(process.last_lines)
        was_added = (
            unit.is_upstream and self.assignments[unit][0] not in self.config.plan.assignments
        )
        if not (
            self.controller.membership.has_been_ready
            or was_added
            or (unit.is_upstream and member.ready_at)
        ):
            if code == 2 and lines:
                raise UsageError(f"{member.id}{where}: {lines[-1]}" if where else lines[-1])
            raise CommandError(
                "\n".join((f"{member.id} didn't start{where}: {cause}.", *lines[-3:]))
            )
        self.bus.record("death", member.id, cause, exit_code=code, last_lines=lines)

    def _where(self, id: str) -> str:
        process = self.processes.get(id)
        return f" on {process.node}" if process and self.config.rpc.host else ""

    async def _close_gateway(self, id: str) -> None:
        limit_s = self.config.settings.cluster.shutdown_timeout_s
        await self._try_call(id, control.Close(limit_s, leaves_port=True))
        self.controller.on_emptied(id)
        self.reconcile()

    async def _try_call(self, id: str, call: control.Call, limit_s: float | None = None) -> Any:
        with suppress(CallError, TimeoutError):
            return await asyncio.wait_for(self.channel.call(id, call), limit_s)

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if not hello and self._records:
            self._records.lose(peer)
        self.controller.on_link(peer, hello, time.monotonic())
        self.reconcile()
        if hello and peer in self.connected("scheduler", "gateway"):
            self.channel.notify(peer, self.controller.membership)

    async def _handle(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Reported(events):
                self.bus.take(events)
            case control.Arrived(request) if self._records:
                self._records.arrived(peer, request, time.monotonic())
            case control.Recorded(request, record) if self._records:
                self._records.ended(request, record)
            case control.RendezvousEntries(id, notes):
                if found := self.controller.find(id):
                    self._running[found[0]].rendezvous |= notes
                    return self._running[found[0]].rendezvous
            case _:
                if not await self._inform_controller(peer, call):
                    return await self._admin(call)
                self.reconcile()
        return None

    async def _inform_controller(self, peer: str, call: control.Call) -> bool:
        """Returns whether the call was for the controller."""
        controller, now = self.controller, time.monotonic()
        match call:
            case control.Reachable(by_all, by_any):
                controller.on_reachable(by_all, by_any, now)
            case control.Emptied(id):
                if (found := controller.find(id)) and found[1].state is Lifecycle.DRAINING:
                    await self._try_call(id, control.Flush(writes=True), c.GRACE_S)
                controller.on_emptied(id)
            case control.PeersLost(why):
                controller.on_peers_lost(peer, why, now)
            case control.Terminating():  # Ray also sends SIGTERM to an actor that we are ending.
                if (found := controller.find(peer)) and found[1].state is not Lifecycle.GONE:
                    controller.drain(found[0], f"{peer} got SIGTERM", now)
            case control.Listening(url):
                self.urls[peer] = url
                controller.on_serving(peer, now)
            case _:
                return False
        return True


async def _log_progress(incarnation: Incarnation) -> None:
    for rounds in count(1):
        await asyncio.sleep(_PROGRESS_S)
        if incarnation.is_overdue or not (
            loading := [m.id for m in incarnation.members if not m.hello]
        ):
            return
        log.info("%s: Still loading, after %.0f s", ", ".join(loading), rounds * _PROGRESS_S)

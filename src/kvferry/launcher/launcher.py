"""The supervisor of `serve`, which starts its members, and starts them again."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NoReturn

from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher.cluster_config import ClusterConfig
from kvferry.launcher.runtime import Runtime
from kvferry.models.adapter import parse_lora_modules
from kvferry.observe.bus import EventBus
from kvferry.observe.records_file import RecordsFile
from kvferry.protocol import control
from kvferry.protocol.actions import Action
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.supervisor import controller as c
from kvferry.supervisor.process import Process
from kvferry.supervisor.supervisor import AdminHandler, Supervisor
from kvferry.supervisor.units import Incarnation, Member, RestartPolicy, UnitState

log = logging.getLogger(__name__)

_PROGRESS_S = 10.0


@dataclass
class _Running:
    """What the launcher holds for a unit's current incarnation."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    deaths: dict[str, str] = field(default_factory=dict)


class Launcher(Supervisor):
    def __init__(
        self, config: ClusterConfig, runtime: Runtime, records: RecordsFile | None
    ) -> None:
        settings = config.settings
        serials = (f"{serial:04x}" for serial in count(secrets.randbelow(0xF000)))
        controller = c.Controller(settings.scheduling, serials, settings.cluster.startup_timeout_s)
        bus = EventBus(settings.observing, records)
        super().__init__(config.rpc, controller, bus, settings.policy.policy)
        controller.pools[config.pool] = control.PoolStatus(config.pool)
        for name, path in parse_lora_modules(config.plan.settings.lora_modules).items():
            controller.adapters[name] = config.find_adapter(name, path)
        self.config = config
        self.runtime = runtime
        self.assignments: dict[UnitState, list[DeviceAssignment]] = {}
        self._records = records
        self._running: dict[UnitState, _Running] = {}

    def engine_of(self, unit: UnitState) -> tuple[str, str | None]:
        return self.config.plan.settings.engine, self.assignments[unit][0].upstream

    async def find_adapter(self, pool: Pool, name: str, path: str) -> LoraAdapter:
        return await asyncio.to_thread(self.config.find_adapter, name, path)

    async def on_cordons_changed(self) -> None:
        await self.runtime.lift(self.cordons)

    async def run(self, admin: AdminHandler) -> NoReturn:
        """Until cancelled. Raises if a process fails before the cluster has first been ready."""
        settings, rpc = self.config.settings, self.config.rpc
        async with self.channel.transport.listen(rpc.listen_address()) as address:
            self.config = replace(self.config, rpc=replace(rpc, supervisor=address))
            reason, now = "the server is starting", time.monotonic()
            if not self.controller.units:
                self.controller.add("scheduler", 1, reason, now)
                for _ in range(settings.cluster.gateways):
                    self.controller.add("gateway", 1, reason, now)
            assignments, size = self.config.plan.assignments, settings.size.unit_size
            for first in range(0, len(assignments), size):
                self.add_unit(assignments[first : first + size], reason)
            await super().run(admin)

    def add_unit(self, assignments: list[DeviceAssignment], reason: str) -> UnitState:
        is_upstream = bool(assignments[0].upstream)
        unit = self.controller.add(
            "instance", len(assignments), reason, time.monotonic(), is_upstream, self.config.pool
        )
        self.assignments[unit] = assignments
        return unit

    def taken_assignments(self) -> list[DeviceAssignment]:
        return [a for unit in self.controller.units for a in self.assignments.get(unit, ())]

    async def close_gateways(self, limit_s: float | None) -> None:
        for unit, _ in self.controller.members("gateway"):
            unit.restart_policy = RestartPolicy.NEVER
        await self.call_gateways(control.Close(limit_s))

    def _perform(self, action: Action) -> None:
        match action:
            case c.StartUnit(unit):
                self._running[unit] = _Running()
                self._tasks.create_task(self._run_unit(unit))
            case c.StopUnit(unit):
                self._running[unit].stop.set()
            case c.Died(id, cause) if found := self.controller.find(id):
                self._running[found[0]].deaths[id] = cause
            case c.CloseGateway(id):
                self._tasks.create_task(self._close_gateway(id))
            case _:
                super()._perform(action)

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

    async def _close_gateway(self, id: str) -> None:
        limit_s = self.config.settings.cluster.shutdown_timeout_s
        await self._try_call(id, control.Close(limit_s, leaves_port=True))
        self.controller.on_emptied(id)
        self.reconcile()

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if not hello and self._records:
            self._records.lose(peer)
        super()._on_link(peer, hello)

    async def _handle(self, peer: str, call: control.Call) -> Any:
        if isinstance(call, control.Arrived | control.Recorded) and self._records:
            return self._records.take(peer, call)
        if isinstance(call, control.DescribeModel):
            return self.config.model()
        return await super()._handle(peer, call)


async def _log_progress(incarnation: Incarnation) -> None:
    for rounds in count(1):
        await asyncio.sleep(_PROGRESS_S)
        if incarnation.is_overdue or not (
            loading := [m.id for m in incarnation.members if not m.hello]
        ):
            return
        log.info("%s: Still loading, after %.0f s", ", ".join(loading), rounds * _PROGRESS_S)

"""Handles the admin routes' calls, which come through any gateway."""

import asyncio
import time
from typing import Any

from kvferry.engines.plan import assign_added_upstream
from kvferry.launcher.runtime import Location
from kvferry.launcher.scaler import Scaler
from kvferry.launcher.supervisor import Supervisor
from kvferry.launcher.units import Member, RestartPolicy, UnitState
from kvferry.protocol import admin, control
from kvferry.protocol.errors import CallError, UsageError

_FLUSH_WAIT_S = 0.5
_NO_USAGE = admin.InstanceUsage(
    running=0, waiting=0, blocks_held=0, blocks_cached=0, blocks_swapped=0
)


class AdminService:
    def __init__(self, supervisor: Supervisor, scaler: Scaler) -> None:
        self._supervisor, self._controller = supervisor, supervisor.controller
        self._scaler = scaler

    async def handle(self, call: control.Call) -> Any:
        match call:
            case control.ListInstances():
                return await self.status()
            case control.ListEvents():
                return admin.EventList(events=list(self._supervisor.bus.cluster_events))
            case control.ShowMetrics():
                return await self._metrics()
            case control.ShowActivity():
                return self._supervisor.bus.recent.activity()
            case control.AddUpstream(url):
                return await self._add(url)
            case control.DrainInstance():
                return await self._drain_instance(call)
            case control.ScaleTo(instances):
                return await self._scaler.scale_by_hand(instances)
            case control.Restart():
                return await self._restart()
            case control.Cordon(node, device):
                return await self._cordon(Location(node, device))
            case control.Uncordon(node, device):
                return await self._uncordon(Location(node, device))
            case control.ListRequests():
                lists = await self._supervisor.call_gateways(call)
                return admin.RequestList(requests=[one for some in lists for one in some or ()])
            case control.CancelRequest(id):
                return await self._call_owner(call, f"There is no live request {id!r}.")
            case control.ShowRequest(id) | control.MigrateRequest(id):
                return await self._call_owner(call, f"There is no request {id!r}, live or recent.")

    async def status(self) -> admin.ClusterStatus:
        """While the scheduler is away, loads are the last that it gave."""
        supervisor, members = self._supervisor, self._controller.members
        await supervisor.update_loads()
        return admin.ClusterStatus(
            policy=supervisor.config.settings.policy.policy,
            queued=supervisor.loads.queued,
            instances=[self._instance_status(*found) for found in members("instance")],
            gateways=[
                {**self._process_status(unit, member), "url": supervisor.urls.get(member.id)}
                for unit, member in members("gateway")
            ],
            scheduler=self._process_status(*members("scheduler")[0]),
            cordons=self._cordons(),
        )

    def _process_status(self, unit: UnitState, member: Member) -> admin.ProcessStatus:
        process = self._supervisor.processes.get(member.id)
        return admin.ProcessStatus(
            id=member.id,
            state=unit.shown_state(member),
            node=process.node if process else None,
            pid=process.pid if process else None,
            waits_for=unit.current.waits_for,
        )

    def _instance_status(self, unit: UnitState, member: Member) -> admin.InstanceStatus:
        supervisor, process = self._supervisor, self._supervisor.processes.get(member.id)
        info = member.hello.instance if member.hello and member.is_connected else None
        return {
            **self._process_status(unit, member),
            "unit": unit.name,
            "role": unit.pd_role,
            "engine": supervisor.config.plan.settings.engine,
            "devices": list(process.devices) if process else [],
            "upstream": supervisor.assignments[unit][0].upstream,
            "abilities": sorted(info.capacity.abilities) if info else [],
            "recompute_reason": (info and info.capacity.recompute_reason) or None,
            "blocks_total": info.capacity.blocks if info else 0,
            "block_size": info.capacity.block_size if info else 0,
            **(supervisor.loads.instances.get(member.id, _NO_USAGE) if info else _NO_USAGE),
        }

    async def _call_owner(self, call: control.Call, unknown: str) -> Any:
        """The first reply will do, so a frozen gateway holds up only a search that fails."""
        channel, gateways = self._supervisor.channel, self._supervisor.connected("gateway")
        calls = [asyncio.create_task(channel.call(gateway, call)) for gateway in gateways]
        try:
            for finished in asyncio.as_completed(calls):
                try:
                    if reply := await finished:
                        return reply
                except CallError as error:
                    if error.fields[0] != 503:  # A gateway's requests die with it.
                        raise
        finally:
            for task in calls:
                task.cancel()
        raise CallError(404, unknown, "not_found")

    async def _metrics(self) -> bytes:
        supervisor = self._supervisor
        if not supervisor.config.settings.observing.observe:
            raise CallError(404, "This server has no metrics (--no-observe).", "not_found")
        await supervisor.flush(_FLUSH_WAIT_S)
        supervisor.bus.note_status(await self.status())
        return supervisor.bus.prometheus.text()

    async def _add(self, upstream: str) -> admin.InstanceStatus:
        """Returns once the upstream is ready or overdue."""
        supervisor = self._supervisor
        try:
            assignment = assign_added_upstream(
                supervisor.config.plan, supervisor.taken_assignments(), upstream
            )
        except UsageError as error:
            raise CallError(400, str(error), param="upstream") from None
        unit = supervisor.add_unit([assignment], "an operator added it")
        unit.restart_policy = RestartPolicy.ONCE_READY
        first, (member,) = unit.current, unit.members
        await supervisor.until(lambda: member.ready_at or first.is_overdue or first.is_gone)
        if not first.is_gone:
            return self._instance_status(unit, member)
        process = supervisor.processes.get(member.id)
        await supervisor.until(lambda: not self._controller.find(member.id))
        lines = process.last_lines if process and not first.was_drained else ()
        raise CallError(
            400, next(reversed(lines), "It was drained before it was ready."), param="upstream"
        )

    async def _drain_instance(self, drain: control.DrainInstance) -> admin.DrainResult:
        known = {member.id: unit for unit, member in self._controller.members("instance")}
        if drain.id not in known:
            message = f"There is no instance {drain.id!r}. There are: {', '.join(known) or 'none'}."
            raise CallError(404, message, "not_found")
        if drain.cordon:
            process = self._supervisor.processes.get(drain.id)
            if not process or (drain.cordon == "device" and not process.devices):
                raise CallError(409, f"{drain.id} has no {drain.cordon} to cordon.", param="cordon")
            for device in process.devices if drain.cordon == "device" else [None]:
                self._add_cordon(Location(process.node, device))
        reason = f"an operator is {'restarting' if drain.restart else 'removing'} it"
        self._controller.drain(known[drain.id], reason, time.monotonic(), restart=drain.restart)
        await self._supervisor.until_replaced(known[drain.id])
        return admin.DrainResult(id=drain.id, restart=drain.restart)

    async def _restart(self) -> admin.RestartResult:
        if self._controller.restart:
            raise CallError(409, "A restart is under way already.", "restarting")
        restart = self._controller.restart_all()
        await self._supervisor.until(lambda: restart.is_done)
        if restart.failed_at:
            raise CallError(
                409,
                f"The restart stopped at {restart.failed_at.name}, which didn't come back. The "
                "other units go on serving. `kvferry events` has the cause.",
                "restart_failed",
            )
        return admin.RestartResult(replaced=restart.replaced)

    async def _cordon(self, location: Location) -> admin.Cordons:
        supervisor = self._supervisor
        processes = supervisor.processes.values()
        used = {Location(p.node, device) for p in processes for device in (None, *p.devices)}
        if location not in (
            known := used | supervisor.cordons | await supervisor.runtime.locations()
        ):
            names = ", ".join(sorted(map(str, known)))
            raise CallError(404, f"There is no {location}. There are: {names}.", "not_found")
        self._add_cordon(location)
        units = [unit for unit in self._controller.units if self._must_leave(unit, location)]
        drained = [member.id for unit in units for member in unit.members]
        for unit in units:
            self._controller.drain(unit, f"{location} is cordoned", time.monotonic())
        # A gateway isn't waited for, as it may itself be waiting to pass this reply on.
        awaited = [unit.members[0].id for unit in units if unit.role == "instance"]
        await supervisor.until(lambda: not any(map(self._controller.find, awaited)))
        return admin.Cordons(drained=drained, cordons=self._cordons())

    def _must_leave(self, unit: UnitState, location: Location) -> bool:
        """The scheduler stays, and so does a gateway on the supervisor's node."""
        processes = filter(None, (self._supervisor.processes.get(m.id) for m in unit.members))
        if unit.role == "instance":
            return any(location.covers(process.node, process.devices) for process in processes)
        home = self._supervisor.config.rpc.host
        return any(home and p.node != home and location.covers(p.node, ()) for p in processes)

    async def _uncordon(self, location: Location) -> admin.Cordons:
        """A node is let back in with all of its devices."""
        cordons = self._supervisor.cordons
        if not (lifted := {c for c in cordons if location.covers(c.node, [c.device or ""])}):
            known = ", ".join(sorted(map(str, cordons))) or "none"
            raise CallError(404, f"{location} has no cordon. There are: {known}.", "not_found")
        cordons -= lifted
        for one in lifted:
            self._supervisor.bus.record("uncordon", str(one), "an operator let it back in")
        await self._supervisor.runtime.lift(cordons)
        return admin.Cordons(cordons=self._cordons())

    def _add_cordon(self, location: Location) -> None:
        if location not in self._supervisor.cordons:
            self._supervisor.cordons.add(location)
            self._supervisor.bus.record(
                "cordon", str(location), "an operator keeps new instances off it"
            )

    def _cordons(self) -> list[admin.CordonStatus]:
        cordons = sorted(self._supervisor.cordons, key=str)
        return [admin.CordonStatus(node=node, device=device) for node, device in cordons]

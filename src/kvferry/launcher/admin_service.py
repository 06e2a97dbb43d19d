"""Answers what operators ask, through whichever gateway."""

import asyncio
from typing import Any

from kvferry.engines.plan import assign_added_upstream
from kvferry.launcher.keeper import Keeper
from kvferry.launcher.members import Member
from kvferry.launcher.runtime import Location
from kvferry.launcher.scaler import Scaler
from kvferry.launcher.supervisor import Supervisor
from kvferry.protocol import control
from kvferry.protocol.errors import CallError, UsageError

_POLL_S = 0.05
_FLUSH_WAIT_S = 0.5
_NO_LOAD = dict.fromkeys(
    ("running", "waiting", "blocks_held", "blocks_cached", "blocks_swapped"), 0
)


class AdminService:
    def __init__(self, supervisor: Supervisor, scaler: Scaler) -> None:
        self._supervisor = supervisor
        self._events = supervisor.events
        self._scaler = scaler

    async def __call__(self, call: control.Call) -> Any:
        match call:
            case control.ListInstances():
                return await self.status()
            case control.ListEvents():
                return {"events": list(self._events.recent)}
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
                return await self._scaler.restart()
            case control.Cordon(node, device):
                return await self._cordon(Location(node, device))
            case control.Uncordon(node, device):
                return await self._uncordon(Location(node, device))
            case control.ListRequests():
                lists = await self._supervisor.ask_gateways(call)
                return {"requests": [request for some in lists for request in some]}
            case control.CancelRequest(id):
                return await self._ask_owner(call, f"There is no live request {id!r}.")
            case control.ShowRequest(id) | control.MigrateRequest(id):
                return await self._ask_owner(call, f"There is no request {id!r}, live or recent.")

    async def _ask_owner(self, call: control.Call, unknown: str) -> Any:
        """The first answer will do, so a frozen gateway holds up only a search that fails."""
        calls, gateways = self._supervisor.calls, self._supervisor.linked("gateway")
        asks = [asyncio.create_task(calls.ask(gateway.id, call)) for gateway in gateways]
        try:
            for ask in asyncio.as_completed(asks):
                try:
                    if answer := await ask:
                        return answer
                except CallError as error:
                    if error.fields[0] != 503:  # A gateway's requests die with it.
                        raise
        finally:
            for ask in asks:
                ask.cancel()
        raise CallError(404, unknown, "not_found")

    async def status(self) -> dict[str, Any]:
        """While the scheduler is away, loads are the last that it gave."""
        supervisor = self._supervisor
        await supervisor.survey()
        return {
            "policy": supervisor.common.settings.policy.policy,
            "queued": supervisor.last_survey["queued"],
            "instances": [
                self._describe(unit, m) for unit in self._supervisor.units() for m in unit.members
            ],
            "gateways": [_whereabouts(m) | {"url": m.url} for m in supervisor.members("gateway")],
            "scheduler": next(map(_whereabouts, supervisor.members("scheduler"))),
            "cordons": self._cordons(),
        }

    async def _metrics(self) -> bytes:
        supervisor = self._supervisor
        if not supervisor.common.settings.observing.observe:
            raise CallError(404, "This server has no metrics (--no-observe).", "not_found")
        await supervisor.flush(_FLUSH_WAIT_S)
        supervisor.bus.note_status(await self.status())
        return supervisor.bus.prometheus.text()

    def _describe(self, unit: Keeper, member: Member) -> dict[str, Any]:
        info = member.hello.instance if member.hello and member.is_linked else None
        load = self._supervisor.last_survey["loads"].get(member.id, _NO_LOAD) if info else _NO_LOAD
        return _whereabouts(member) | {
            "unit": unit.name,
            "role": member.spec.unit.pd_role,
            "engine": member.spec.plan.settings.engine,
            "devices": member.devices,
            "upstream": member.spec.assignment.upstream,
            "abilities": sorted(info.capacity.abilities) if info else [],
            "blocks_total": info.capacity.blocks if info else 0,
            "block_size": info.capacity.block_size if info else 0,
            **load,
        }

    async def _add(self, upstream: str) -> dict[str, Any]:
        """Returns once it is ready or overdue."""
        supervisor = self._supervisor
        taken = [member.spec.assignment for member in supervisor.members("instance")]
        try:
            assignment = assign_added_upstream(supervisor.common.plan, taken, upstream)
        except UsageError as error:
            raise CallError(400, str(error), param="upstream") from None
        unit = supervisor.add_unit([assignment], "an operator added it")
        unit.is_on_trial = True
        (member,) = unit.members
        while not (member.ready_at or member.is_overdue):
            if member.gone.is_set():
                lines = (
                    ()
                    if member.drained.is_set() or not member.process
                    else member.process.last_lines
                )
                why = next(reversed(lines), "It was drained before it was ready.")
                raise CallError(400, why, param="upstream")
            await asyncio.sleep(_POLL_S)
        unit.is_on_trial = False
        return self._describe(unit, member)

    async def _drain_instance(self, drain: control.DrainInstance) -> dict[str, Any]:
        known = {
            member.id: (unit, member)
            for unit in self._supervisor.units()
            for member in unit.members
        }
        if drain.id not in known:
            message = f"There is no instance {drain.id!r}. There are: {', '.join(known) or 'none'}."
            raise CallError(404, message, "not_found")
        unit, member = known[drain.id]
        if drain.cordon:
            if not member.node or (drain.cordon == "device" and not member.devices):
                raise CallError(409, f"{drain.id} has no {drain.cordon} to cordon.", param="cordon")
            for device in member.devices if drain.cordon == "device" else [None]:
                self._close_off(Location(member.node, device))
        if not drain.restart:
            unit.retire()
        self._supervisor.drain(
            unit, f"an operator is {'restarting' if drain.restart else 'removing'} it"
        )
        await member.gone.wait()
        return {"id": drain.id, "restart": drain.restart}

    async def _cordon(self, location: Location) -> dict[str, Any]:
        supervisor = self._supervisor
        used = {
            Location(m.node, d) for m in supervisor.members() if m.node for d in (None, *m.devices)
        }
        if location not in (
            locations := used | supervisor.cordons | await supervisor.runtime.locations()
        ):
            known = ", ".join(sorted(map(str, locations)))
            raise CallError(404, f"There is no {location}. There are: {known}.", "not_found")
        self._close_off(location)
        units = [
            unit
            for unit in supervisor.keepers
            if any(_must_leave(m, location) for m in unit.members)
        ]
        drained = [member for unit in units for member in unit.members]
        for unit in units:
            supervisor.drain(unit, f"{location} is cordoned")
        # A gateway isn't waited for, as it may itself be waiting to pass this answer on.
        await asyncio.gather(*(m.gone.wait() for m in drained if m.spec.role == "instance"))
        return {"drained": [member.id for member in drained], "cordons": self._cordons()}

    async def _uncordon(self, location: Location) -> dict[str, Any]:
        """A node is let back in with all of its devices."""
        cordons = self._supervisor.cordons
        if not (lifted := {c for c in cordons if location.covers(c.node, [c.device or ""])}):
            known = ", ".join(sorted(map(str, cordons))) or "none"
            raise CallError(404, f"{location} has no cordon. There are: {known}.", "not_found")
        cordons -= lifted
        for one in lifted:
            self._events.record("uncordon", str(one), "an operator let it back in")
        await self._supervisor.runtime.lift(cordons)
        return {"cordons": self._cordons()}

    def _close_off(self, location: Location) -> None:
        if location not in self._supervisor.cordons:
            self._supervisor.cordons.add(location)
            self._events.record("cordon", str(location), "an operator keeps new instances off it")

    def _cordons(self) -> list[dict[str, Any]]:
        return [location._asdict() for location in sorted(self._supervisor.cordons, key=str)]


def _must_leave(member: Member, location: Location) -> bool:
    """What has to run beside the supervisor stays."""
    match member.spec.role:
        case "instance":
            return location.covers(member.node, member.devices)
        case "gateway":
            is_away = member.spec.host and member.node != member.spec.host
            return bool(is_away) and location.covers(member.node, ())
    return False


def _whereabouts(member: Member) -> dict[str, Any]:
    return {
        "id": member.id,
        "state": member.state,
        "node": member.node,
        "pid": member.process and member.process.pid,
        "waits_for": member.waits_for,
    }

"""Answers what operators ask, through whichever gateway."""

import asyncio
from typing import Any

from kvferry.engines.plan import added_seat
from kvferry.protocol import questions as q
from kvferry.protocol.errors import AnswerError, UsageError
from kvferry.runtime.keeper import Keeper
from kvferry.runtime.members import Member
from kvferry.runtime.process import Spot
from kvferry.runtime.scaler import Scaler
from kvferry.runtime.supervisor import Supervisor

_POLL_S = 0.05
_FLUSH_WAIT_S = 0.5
_NO_LOAD = dict.fromkeys(
    ("running", "waiting", "blocks_held", "blocks_cached", "blocks_swapped"), 0
)


class Desk:
    def __init__(self, supervisor: Supervisor, scaler: Scaler) -> None:
        self._supervisor = supervisor
        self._events = supervisor.events
        self._scaler = scaler

    async def __call__(self, question: q.Question) -> Any:
        match question:
            case q.ListInstances():
                return await self.status()
            case q.ListEvents():
                return {"events": list(self._events.recent)}
            case q.ShowMetrics():
                return await self._metrics()
            case q.ShowActivity():
                return self._supervisor.observatory.recent.activity()
            case q.AddUpstream(url):
                return await self._add(url)
            case q.DrainInstance():
                return await self._drain_instance(question)
            case q.ScaleTo(instances):
                return await self._scaler.scale_by_hand(instances)
            case q.Restart():
                return await self._scaler.restart()
            case q.Cordon(node, device):
                return await self._cordon(Spot(node, device))
            case q.Uncordon(node, device):
                return await self._uncordon(Spot(node, device))
            case q.ListRequests():
                lists = await self._supervisor.ask_gateways(question)
                return {"requests": [request for some in lists for request in some]}
            case q.CancelRequest(id):
                return await self._ask_owner(question, f"There is no live request {id!r}.")
            case q.ShowRequest(id) | q.MigrateRequest(id):
                return await self._ask_owner(
                    question, f"There is no request {id!r}, live or recent."
                )

    async def _ask_owner(self, question: q.Question, unknown: str) -> Any:
        """The first answer will do, so a frozen gateway holds up only a search that fails."""
        calls, gateways = self._supervisor.calls, self._supervisor.linked("gateway")
        asks = [asyncio.create_task(calls.ask(gateway.id, question)) for gateway in gateways]
        try:
            for ask in asyncio.as_completed(asks):
                try:
                    if answer := await ask:
                        return answer
                except AnswerError as error:
                    if error.fields[0] != 503:  # A gateway's requests die with it.
                        raise
        finally:
            for ask in asks:
                ask.cancel()
        raise AnswerError(404, unknown, "not_found")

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
            raise AnswerError(404, "This server has no metrics (--no-observe).", "not_found")
        await supervisor.flush(_FLUSH_WAIT_S)
        supervisor.observatory.note_status(await self.status())
        return supervisor.observatory.prometheus.text()

    def _describe(self, unit: Keeper, member: Member) -> dict[str, Any]:
        info = member.hello.instance if member.hello and member.is_linked else None
        load = self._supervisor.last_survey["loads"].get(member.id, _NO_LOAD) if info else _NO_LOAD
        return _whereabouts(member) | {
            "unit": unit.name,
            "role": member.launch.unit.side,
            "engine": member.launch.plan.settings.engine,
            "devices": member.devices,
            "upstream": member.launch.seat.upstream,
            "abilities": sorted(info.capacity.abilities) if info else [],
            "blocks_total": info.capacity.blocks if info else 0,
            "block_size": info.capacity.block_size if info else 0,
            **load,
        }

    async def _add(self, upstream: str) -> dict[str, Any]:
        """Returns once it is ready or overdue."""
        supervisor = self._supervisor
        taken = [member.launch.seat for member in supervisor.members("instance")]
        try:
            seat = added_seat(supervisor.common.plan, taken, upstream)
        except UsageError as error:
            raise AnswerError(400, str(error), param="upstream") from None
        unit = supervisor.add_unit([seat], "an operator added it")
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
                raise AnswerError(400, why, param="upstream")
            await asyncio.sleep(_POLL_S)
        unit.is_on_trial = False
        return self._describe(unit, member)

    async def _drain_instance(self, drain: q.DrainInstance) -> dict[str, Any]:
        known = {
            member.id: (unit, member)
            for unit in self._supervisor.units()
            for member in unit.members
        }
        if drain.id not in known:
            message = f"There is no instance {drain.id!r}. There are: {', '.join(known) or 'none'}."
            raise AnswerError(404, message, "not_found")
        unit, member = known[drain.id]
        if drain.cordon:
            if not member.node or (drain.cordon == "device" and not member.devices):
                raise AnswerError(
                    409, f"{drain.id} has no {drain.cordon} to cordon.", param="cordon"
                )
            for device in member.devices if drain.cordon == "device" else [None]:
                self._close_off(Spot(member.node, device))
        if not drain.restart:
            unit.retire()
        self._supervisor.drain(
            unit, f"an operator is {'restarting' if drain.restart else 'removing'} it"
        )
        await member.gone.wait()
        return {"id": drain.id, "restart": drain.restart}

    async def _cordon(self, spot: Spot) -> dict[str, Any]:
        supervisor = self._supervisor
        used = {Spot(m.node, d) for m in supervisor.members() if m.node for d in (None, *m.devices)}
        if spot not in (spots := used | supervisor.cordons | await supervisor.runtime.spots()):
            known = ", ".join(sorted(map(str, spots)))
            raise AnswerError(404, f"There is no {spot}. There are: {known}.", "not_found")
        self._close_off(spot)
        units = [
            unit for unit in supervisor.keepers if any(_must_leave(m, spot) for m in unit.members)
        ]
        drained = [member for unit in units for member in unit.members]
        for unit in units:
            supervisor.drain(unit, f"{spot} is cordoned")
        # A gateway isn't waited for, as it may itself be waiting to pass this answer on.
        await asyncio.gather(*(m.gone.wait() for m in drained if m.launch.role == "instance"))
        return {"drained": [member.id for member in drained], "cordons": self._cordons()}

    async def _uncordon(self, spot: Spot) -> dict[str, Any]:
        """A node is let back in with all of its devices."""
        cordons = self._supervisor.cordons
        if not (lifted := {c for c in cordons if spot.covers(c.node, [c.device or ""])}):
            known = ", ".join(sorted(map(str, cordons))) or "none"
            raise AnswerError(404, f"{spot} has no cordon. There are: {known}.", "not_found")
        cordons -= lifted
        for one in lifted:
            self._events.record("uncordon", str(one), "an operator let it back in")
        await self._supervisor.runtime.lift(cordons)
        return {"cordons": self._cordons()}

    def _close_off(self, spot: Spot) -> None:
        if spot not in self._supervisor.cordons:
            self._supervisor.cordons.add(spot)
            self._events.record("cordon", str(spot), "an operator keeps new instances off it")

    def _cordons(self) -> list[dict[str, Any]]:
        return [spot._asdict() for spot in sorted(self._supervisor.cordons, key=str)]


def _must_leave(member: Member, spot: Spot) -> bool:
    """What has to run beside the supervisor stays."""
    match member.launch.role:
        case "instance":
            return spot.covers(member.node, member.devices)
        case "gateway":
            is_away = member.launch.host and member.node != member.launch.host
            return bool(is_away) and spot.covers(member.node, ())
    return False


def _whereabouts(member: Member) -> dict[str, Any]:
    return {
        "id": member.id,
        "state": member.state,
        "node": member.node,
        "pid": member.process and member.process.pid,
        "waits_for": member.waits_for,
    }

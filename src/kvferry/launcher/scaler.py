"""Changes which units there are: by hand, by the load, and in a rolling restart."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher.keeper import Keeper
from kvferry.launcher.supervisor import Supervisor
from kvferry.protocol.errors import CallError, UsageError
from kvferry.rpc.addresses import LOOPBACK
from kvferry.scheduler.autoscaler import SAMPLE_S, Autoscaler
from kvferry.scheduler.sizes import UnitLoad, next_to_go

_POLL_S = 0.05
_MOST_ON_ONE_CPU = 64
"""A slip of the finger mustn't start thousands of processes."""
_MOST_ON_RAY = 4096


class Scaler:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._settings, self._plan = supervisor.common.settings, supervisor.common.plan
        self._sizes = self._settings.sizes(len(self._plan.assignments))
        self._is_restarting = False

    async def autoscale(self) -> None:
        if not self._sizes.autoscales:
            return
        supervisor, startup_s = self._supervisor, 0.0
        autoscaler = Autoscaler(self._sizes, self._settings.size, self._settings.scheduling)
        await supervisor.whole.wait()
        while True:
            await asyncio.sleep(SAMPLE_S)
            if await supervisor.survey():
                startup_s = self._last_startup_s() or startup_s
                loads, now = supervisor.last_survey["sides"], time.monotonic()
                if scale := autoscaler.decide(loads, self._instances(), startup_s, now):
                    with suppress(UsageError):  # A unit that is draining still has the seats.
                        self._scale(*scale)

    async def scale_by_hand(self, instances: int) -> dict[str, Any]:
        await self._supervisor.survey()
        try:
            self._sizes.check(instances)
            return self._scale(instances, "an operator asked")
        except UsageError as error:
            raise CallError(400, str(error), param="instances") from None

    async def restart(self) -> dict[str, Any]:
        """It stops at the first replacement that fails, and so leaves the rest serving."""
        if self._is_restarting:
            raise CallError(409, "A restart is under way already.", "restarting")
        self._is_restarting, replaced = True, list[str]()
        try:
            for unit, members in [(u, u.members) for u in self._kept() if u.members[0].ready_at]:
                await self._wait_for_all()
                if unit.members is members and not unit.is_retired:
                    self._supervisor.drain(unit, "an operator is restarting every unit")
                    await self._wait_for(unit)
                    replaced += [member.id for member in members]
        finally:
            self._is_restarting = False
        return {"replaced": replaced}

    async def _wait_for_all(self) -> None:
        """So that two are never down at once. One that has nowhere to run isn't waited for."""
        for unit in self._kept():
            if not unit.members[0].is_overdue:
                await self._wait_for(unit)

    async def _wait_for(self, unit: Keeper) -> None:
        if unit.members[0].leaves_for or not unit.members[0].is_alive:
            await unit.members[0].gone.wait()
        heirs = unit.members
        while not (unit.is_retired or unit.is_ready):
            is_lost = unit.members is not heirs or any(heir.state == "broken" for heir in heirs)
            if is_lost or any(heir.is_overdue for heir in heirs):
                raise CallError(
                    409,
                    f"The restart stopped at {unit.name}, which didn't come back. The other units "
                    "go on serving. `kvferry events` has the cause.",
                    "restart_failed",
                )
            await asyncio.sleep(_POLL_S)

    def _scale(self, instances: int, reason: str) -> dict[str, Any]:
        supervisor, kept, before = self._supervisor, self._kept(), self._instances()
        assignments, size = (
            self._assignments(max(0, instances - before), instances),
            self._sizes.unit,
        )
        if instances != before:
            supervisor.events.record("scale", "cluster", f"{before} to {instances}, as {reason}")
        added = [
            supervisor.add_unit(assignments[first : first + size], "the cluster is growing")
            for first in range(0, len(assignments), size)
        ]
        removed = []
        while len(kept) * size > instances:
            unit = kept.pop(next_to_go(list(map(self._standing, kept)), self._settings.scheduling))
            unit.retire()
            supervisor.drain(unit, "the cluster is shrinking")
            removed.append(unit)
        return {"instances": instances, "starting": _ids(added), "draining": _ids(removed)}

    def _assignments(self, count: int, instances: int) -> list[DeviceAssignment]:
        taken = [member.spec.assignment for member in self._supervisor.members("instance")]
        free, like = self._plan.free_assignments(taken), self._plan.assignments[0]
        if not (is_on_ray := self._settings.cluster.runtime == "ray"):
            cordons = self._supervisor.cordons
            free = [s for s in free if not any(c.covers(LOOPBACK, s.devices) for c in cordons)]
        if count <= len(free):
            return free[:count]
        most = max(self._sizes.most, _MOST_ON_RAY if is_on_ray else _MOST_ON_ONE_CPU)
        if like.upstream:
            why = "kvferry doesn't start upstreams. Start one, and give it to `kvferry add`."
        elif like.gpus and not is_on_ray:
            why = f"This machine's GPUs have room for {len(free)} more just now."
        elif instances > most:
            why = f"Past {most}, the server has to be started with --max-instances."
        else:
            return free + [like] * (count - len(free))
        raise UsageError(f"Can't scale to {instances}. {why}")

    def _kept(self) -> list[Keeper]:
        return [unit for unit in self._supervisor.units() if not unit.is_retired]

    def _instances(self) -> int:
        return len(self._kept()) * self._sizes.unit

    def _standing(self, unit: Keeper) -> UnitLoad:
        loads = self._supervisor.last_survey["loads"]
        held = sum(loads[m.id]["blocks_held"] for m in unit.members if m.id in loads)
        return UnitLoad(unit.members[0].spec.unit.pd_role, unit.is_ready, held)

    def _last_startup_s(self) -> float:
        members = self._supervisor.members("instance")
        return max(((m.ready_at or 0.0, m.loaded_in_s) for m in members), default=(0.0, 0.0))[1]


def _ids(units: list[Keeper]) -> list[str]:
    return [member.id for unit in units for member in unit.members]

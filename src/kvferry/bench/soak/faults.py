"""Injecting faults, with signals and through the admin routes."""

import asyncio
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from random import Random

from kvferry.bench.processes import descendants_of
from kvferry.bench.soak import plan
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.plan import Fault, FaultKind, MemberStatus
from kvferry.bench.soak.verdict import Findings, unhealed

_POLL_S = 0.2
_SCALE_IN_WAIT_S = 2.0
_MIGRATIONS_PER_S = 1.0


def signal_descendant(server: int, pid: int, number: signal.Signals) -> bool:
    """Signal `pid` only if it descends from the server. Returns whether it was sent."""
    if pid in descendants_of(server):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            return True
    return False


class Faults:
    def __init__(self, client: SoakClient, server: int, unit_size: int, findings: Findings) -> None:
        self._client = client
        self._server = server
        self._unit_size = unit_size
        self._findings = findings
        self._affected: set[str] = set()
        self._signalled: set[str] = set()
        """The ids of processes whose death would be our doing."""
        self._frozen: set[int] = set()

    async def inject(self, faults: Iterable[Fault], until: float) -> None:
        """Time that is lost in waiting for a target is made up."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as under_way:
            for fault in faults:
                due += fault.gap_s
                if (at := max(due, time.monotonic() + plan.LEAST_GAP_S)) > until:
                    return
                await asyncio.sleep(at - time.monotonic())
                await self.note_deaths()
                if chosen := await self._await_target(fault, until):
                    under_way.create_task(self._apply(*chosen))

    async def migrate(self, random: Random, until: float) -> None:
        async with asyncio.TaskGroup() as under_way:
            while time.monotonic() + (gap_s := random.expovariate(_MIGRATIONS_PER_S)) < until:
                await asyncio.sleep(gap_s)
                under_way.create_task(self._migrate_one(random.random(), random.uniform(-1, 1)))

    async def note_deaths(self) -> None:
        """Requests survive a process that crashes by itself, so nothing else would show it."""
        for event in (await self._client.get("events"))["events"]:
            if event["kind"] == "death" and event["instance"] not in self._signalled:
                why = [event["reason"], *event["last_lines"][-1:]]
                self._findings.unprovoked_deaths[event["instance"]] = ": ".join(why)

    async def unhealed(self) -> list[str]:
        return unhealed(await self._client.get("instances"), self._affected)

    async def scale_to(self, units: int) -> None:
        await self._client.post("scale", {"instances": units * self._unit_size})

    def thaw_all(self) -> None:
        for pid in list(self._frozen):
            self._thaw(pid)

    async def _await_target(
        self, fault: Fault, until: float
    ) -> tuple[Fault, MemberStatus | None] | None:
        began = time.monotonic()
        while time.monotonic() < until:
            status = await self._client.get("instances")
            if fault.kind is FaultKind.SCALE_OUT:
                return fault, None
            if fault.kind is FaultKind.SCALE_IN:
                if plan.may_scale_in(status):
                    return fault, None
                if time.monotonic() > began + _SCALE_IN_WAIT_S:
                    fault = replace(fault, kind=FaultKind.REMOVE)
            elif member := plan.target(fault, status, self._affected, self._server):
                self._affected.add(member["id"])
                return fault, member
            await asyncio.sleep(_POLL_S)
        return None

    async def _apply(self, fault: Fault, member: MemberStatus | None) -> None:
        if not member:
            await self.scale_to(fault.units)
        elif fault.kind in (FaultKind.RESTART, FaultKind.REMOVE):
            body = {"restart": fault.kind is FaultKind.RESTART}
            await self._client.post(f"instances/{member['id']}/drain", body)
        elif not await self._signal(fault, member):
            return
        self._findings.faults[fault.kind] += 1

    async def _signal(self, fault: Fault, member: MemberStatus) -> bool:
        number = signal.SIGKILL if fault.kind is FaultKind.KILL else signal.SIGSTOP
        if not signal_descendant(self._server, member["pid"], number):
            return False
        self._signalled.add(member["id"])
        if number is signal.SIGSTOP:
            self._frozen.add(member["pid"])
        if fault.kind is FaultKind.THAW:
            await asyncio.sleep(fault.frozen_s)
            self._thaw(member["pid"])
            self._affected.remove(member["id"])
        return True

    def _thaw(self, pid: int) -> None:
        self._frozen.discard(pid)
        signal_descendant(self._server, pid, signal.SIGCONT)

    async def _migrate_one(self, which: float, where: float) -> None:
        """Below 0, `where` leaves it to the scheduler. A refusal is fair: blocks may run out."""
        live = (await self._client.get("requests"))["requests"]
        if not (request := plan.picked([r for r in live if r["state"] == "running"], which)):
            return
        others = sorted({r["instance"] for r in live} - {None, request["instance"]})
        body = {"to": plan.picked(others, where)} if where >= 0 else {}
        moved = await self._client.post(f"requests/{request['id']}/migrate", body, may_refuse=True)
        self._findings.migrations_asked["done" if moved else "refused"] += 1

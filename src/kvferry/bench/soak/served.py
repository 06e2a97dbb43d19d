"""Injecting faults into `kvferry serve`, with signals and through the admin routes."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvferry.bench.processes import descendants_of
from kvferry.bench.servers import RunningServer, shut_down
from kvferry.bench.soak import plan
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.cluster import POLL_S, Injection, SoakedCluster, signal_descendant
from kvferry.bench.soak.plan import Fault, FaultKind, MemberStatus
from kvferry.bench.soak.settings import ClusterSettings, LoadSettings
from kvferry.bench.soak.verdict import members_of, unhealed

_SCALE_IN_WAIT_S = 2.0


class ServedCluster(SoakedCluster[Fault]):
    warm_up_share = 1 / 3

    def __init__(self, server: RunningServer, settings: ClusterSettings) -> None:
        super().__init__(client := SoakClient(server.client), client, settings.gateways)
        self._process, self._server = server.process, server.pid
        self._unit_size = settings.unit_size
        self._affected: set[str] = set()
        self._signalled: set[str] = set()
        """The ids of processes whose death would be our doing."""
        self._frozen: set[int] = set()

    async def note_deaths(self) -> None:
        for event in (await self.client.get("events"))["events"]:
            if event["kind"] == "death" and event["instance"] not in self._signalled:
                why = [event["reason"], *event["last_lines"][-1:]]
                self.found.unprovoked_deaths[event["instance"]] = ": ".join(why)

    async def unhealed(self) -> list[str]:
        return unhealed(await self.client.get("instances"), self._affected)

    async def begin_rest(self) -> None:
        await self._scale_to(plan.UNITS)

    def judged(self, status: dict[str, Any]) -> dict[int, str]:
        return {m["pid"]: m["id"] for m in members_of(status) if m["pid"]} | {
            self._server: "server"
        }

    def pids(self) -> set[int]:
        return descendants_of(self._server)

    async def metrics(self) -> Counter[tuple[str, ...]]:
        return await self.filled.metrics()

    def thaw_all(self) -> None:
        for pid in list(self._frozen):
            self._thaw(pid)

    async def shut_down(self) -> int:
        return await shut_down(self._process)

    def _faults(self, load: LoadSettings, part: int) -> Iterator[Fault]:
        return plan.faults(load.seed, part, load.fault_gap_s)

    async def _await_target(self, fault: Fault, until: float) -> Injection | None:
        began = time.monotonic()
        while time.monotonic() < until:
            status = await self.client.get("instances")
            if fault.kind is FaultKind.SCALE_OUT:
                return self._apply(fault, None)
            if fault.kind is FaultKind.SCALE_IN:
                if plan.may_scale_in(status):
                    return self._apply(fault, None)
                if time.monotonic() > began + _SCALE_IN_WAIT_S:
                    fault = replace(fault, kind=FaultKind.REMOVE)
            elif member := plan.target(fault, status, self._affected, self._server):
                self._affected.add(member["id"])
                return self._apply(fault, member)
            await asyncio.sleep(POLL_S)
        return None

    async def _apply(self, fault: Fault, member: MemberStatus | None) -> None:
        if not member:
            await self._scale_to(fault.units)
        elif fault.kind in (FaultKind.RESTART, FaultKind.REMOVE):
            body = {"restart": fault.kind is FaultKind.RESTART}
            await self.client.post(f"instances/{member['id']}/drain", body)
        elif not await self._signal(fault, member):
            return
        self.found.faults[fault.kind] += 1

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

    async def _scale_to(self, units: int) -> None:
        await self.client.post("scale", {"instances": units * self._unit_size})

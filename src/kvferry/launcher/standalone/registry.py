"""The supervisor of `kvferry scheduler`, with which gateways and instances register.

Every scheduler has one, and each knows the whole cluster. Only that of the leader stops a unit.
"""

import asyncio
import math
import time
from collections.abc import Callable
from itertools import repeat
from typing import Any

from kvferry.observe.bus import EventBus
from kvferry.protocol import control
from kvferry.protocol.actions import Action
from kvferry.protocol.errors import CallError, counted
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import PdRole, Pool, ProcessInfo
from kvferry.rpc.config import RpcConfig
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.supervisor import controller as c
from kvferry.supervisor.process import Location, Process
from kvferry.supervisor.supervisor import Supervisor
from kvferry.supervisor.units import UnitState

_EXIT_S = 3.0
"""A process that is still linked this long after its unit has stopped is taken in again."""


class Registry(Supervisor):
    def __init__(
        self,
        rpc: RpcConfig,
        bus: EventBus,
        policy: str,
        scheduling: SchedulerSettings,
        is_leading: Callable[[], bool],
    ) -> None:
        super().__init__(rpc, c.Controller(scheduling, repeat("")), bus, policy)
        self.controller.membership = control.Membership(has_been_ready=True)
        self.is_leading = is_leading
        self.wanted_instances = 0
        self._is_disaggregated = scheduling.disaggregate != "off"
        self._linked: dict[str, tuple[Hello, ProcessInfo]] = {}
        self._descriptions: dict[UnitState, tuple[Hello, ProcessInfo]] = {}
        """What a member of each unit said of itself. All of them say the same of their engine."""
        self._joining: dict[str, tuple[control.JoinUnit, Pool]] = {}
        self._stopped_at: dict[str, float] = {}
        self._held_cordons = control.HeldCordons()

    def desired_instances(self, model: str) -> int:
        return self.wanted_instances

    def engine_of(self, unit: UnitState) -> tuple[str, str | None]:
        _, info = self._descriptions[unit]
        return info.engine, info.upstream

    async def on_cordons_changed(self) -> None:
        version = max(time.time(), math.nextafter(self._held_cordons.version, math.inf))
        self._hold(control.HeldCordons(version, tuple(self.cordons)))

    def is_linked(self, id: str) -> bool:
        return id in self._linked

    def tick(self) -> None:
        """Takes in those whose link has outlived their unit, and empties what is cordoned."""
        now = time.monotonic()
        self._stopped_at = {id: at for id, at in self._stopped_at.items() if now - at < _EXIT_S}
        for id, (hello, _) in list(self._linked.items()):
            if not self.controller.find(id):
                self._register(id, hello)
        if not (self.is_leading() and self.connected("gateway")):
            # Otherwise an instance is ready once the scheduler says that the gateways reach it.
            for id in self.connected("instance"):
                self.controller.on_serving(id, now)
        for unit, member in self.controller.members("instance") if self.is_leading() else ():
            if cordon := self._cordon_of(member.id):
                self.controller.drain(unit, f"{cordon} is cordoned", now)
        self.reconcile()

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if hello and hello.process and hello.process.role != "scheduler":
            self._linked[peer] = hello, hello.process
            self._register(peer, hello)
            return
        self._linked.pop(peer, None)
        self._joining.pop(peer, None)
        if not self.controller.find(peer):
            self.processes.pop(peer, None)
            self.urls.pop(peer, None)
        super()._on_link(peer, hello)

    def _register(self, id: str, hello: Hello) -> None:
        (_, info), controller = self._linked[id], self.controller
        self.processes[id] = Process(id, info.node, info.pid, info.devices)
        if info.members and not controller.find(id) and id not in self._stopped_at:
            if info.role == "instance" and self._is_disaggregated == (info.pd_role == "mixed"):
                self.channel.notify(id, control.Exit(restart=True))  # It needs another P/D role.
            elif not any(map(controller.find, info.members)):
                self._adopt(id, info.members, info.pd_role)
        if info.role == "instance":
            self.channel.notify(id, self._held_cordons)
        if info.role == "instance" and not hello.instance:
            controller.on_loading(id)
            self.reconcile()
            return
        if id in self.urls:  # It said so on this link, perhaps while its last unit was ending.
            controller.on_serving(id, time.monotonic())
        super()._on_link(id, hello)

    def _adopt(self, id: str, members: tuple[str, ...], pd_role: PdRole | None) -> UnitState:
        _, info = self._linked[id]
        now, is_upstream = time.monotonic(), bool(info.upstream)
        unit = self.controller.adopt(
            info.role, members, pd_role, now, is_upstream, self._pool_of(id)
        )
        self._descriptions[unit] = self._linked[id]
        for member in members:
            self._joining.pop(member, None)
            if member in self._linked:
                self.controller.on_loading(member)
        return unit

    async def _handle(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.JoinUnit():
                unit = found[0] if (found := self.controller.find(peer)) else self._join(peer, call)
                return control.FormedUnit(tuple(m.id for m in unit.members), unit.pd_role)
            case control.HeldCordons(version, locations):
                if version > self._held_cordons.version:
                    self.cordons = set(map(Location._make, locations))
                    self._hold(call)
                return None
        return await super()._handle(peer, call)

    def _join(self, id: str, join: control.JoinUnit) -> UnitState:
        """Instances that ask for the same form units in the order in which they come."""
        self._joining.pop(id, None)
        if why := self._why_refused(id, join):
            raise CallError(409, why)
        self._joining[id] = wish = join, self._pool_of(id)
        members = tuple(other for other in self._joining if self._joining[other] == wish)
        if missing := join.size - len(members):
            raise CallError(409, f"Its unit lacks {counted(missing, 'instance')} (--unit-size).")
        self.controller.on_started(unit := self._adopt(id, members, join.pd_role), time.monotonic())
        self.reconcile()
        return unit

    def _why_refused(self, id: str, join: control.JoinUnit) -> str | None:
        if cordon := self._cordon_of(id):
            return f"{cordon} is cordoned."
        if join.pd_role and not self._is_disaggregated:
            return f"--pd-role {join.pd_role} needs --disaggregate on the scheduler."
        return None

    def _pool_of(self, id: str) -> Pool:
        hello, info = self._linked[id]
        return Pool(info.model, hello.fingerprint)

    def _cordon_of(self, id: str) -> Location | None:
        process = self.processes.get(id)
        return next(
            (c for c in self.cordons if process and c.covers(process.node, process.devices)), None
        )

    def _hold(self, cordons: control.HeldCordons) -> None:
        self._held_cordons = cordons
        for id, (_, info) in self._linked.items():
            if info.role == "instance":
                self.channel.notify(id, cordons)

    def _perform(self, action: Action) -> None:
        super()._perform(action)
        match action:
            case c.LogEvent("drain", id, reason) if found := self.controller.find(id):
                unit = found[0]
                if unit.role == "instance" and self.is_leading():
                    grace_s = unit.current.grace_s
                    self.channel.notify(id, control.Draining(reason, not unit.is_retired, grace_s))
            case c.Died(id, _):
                self.bus.record("death", id, "it died, froze or was cut off")
            case c.StopUnit(unit):
                self._stop(unit)

    def _stop(self, unit: UnitState) -> None:
        now = time.monotonic()
        for member in unit.members:
            if self.is_leading():
                self.channel.notify(member.id, control.Exit(restart=not unit.is_retired))
            if member.id in self._linked:
                self._stopped_at[member.id] = now
            else:
                self.urls.pop(member.id, None)
            self.processes.pop(member.id, None)
        self.controller.on_stopped(unit, now)
        asyncio.get_running_loop().call_soon(self._forget, unit)

    def _forget(self, unit: UnitState) -> None:
        self.reconcile()
        del self._descriptions[unit]

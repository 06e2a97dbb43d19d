"""A world with a supervisor: its units fail over, are replaced, and come and go with the load."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from kvferry.protocol.events import EventKind
from kvferry.protocol.types import PdRole, Reason, Unit
from kvferry.rpc.settings import RELINK_S
from kvferry.scheduler.autoscaler import SAMPLE_S, Autoscaler, loads_of
from kvferry.scheduler.settings import GRACE_S
from kvferry.scheduler.sizes import Sizes, UnitLoad, next_pd_role, next_to_go
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.workloads.run import RunEvent
from kvferry.simulator.world import World, WorldSettings


def index_of(name: str) -> int:
    """Every life of an instance has the same: i3-0 and i3-7 have 3."""
    return int(name[1:].partition("-")[0])


@dataclass(eq=False)
class VirtualUnit:
    index: int
    pd_role: PdRole
    added_at: float
    members: list[VirtualInstance] = field(default_factory=list)
    """Those of its present life. There are none while it starts."""
    is_leaving: bool = False
    is_retired: bool = False

    @property
    def is_ready(self) -> bool:
        return bool(self.members) and not self.is_leaving


class SupervisedWorld(World):
    def __init__(
        self,
        settings: WorldSettings,
        sizes: Sizes,
        startup_s: Callable[[], float],
        gateways: Iterable[str] = ("g",),
        kind: type[VirtualInstance] = VirtualInstance,
    ) -> None:
        """The first units are ready at once."""
        self.sizes = sizes
        self.units: list[VirtualUnit] = []
        self.events: list[RunEvent] = []
        self._startup_s = startup_s
        self._lives = count()
        self._emptied: set[str] = set()
        self._to_restart: list[str] = []
        self._spent_s = 0.0
        super().__init__(settings, (), gateways, kind)
        if sizes.autoscales:
            self._autoscale(Autoscaler(sizes, settings.size, settings.scheduling))

    def instance_seconds(self) -> float:
        """Starting and draining count too."""
        lives_s = (self.clock.now - unit.added_at for unit in self.units)
        return self.sizes.unit * (self._spent_s + sum(lives_s))

    def kill(self, name: str) -> None:
        self._lose(name, "was killed")

    def freeze(self, name: str) -> None:
        if (instance := self.instances[name]).is_awake and (unit := self._unit_of(name)):
            for member in unit.members:
                member.stall()
            instance.freeze()
            patience_s = self.network.heartbeat_timeout_s + RELINK_S
            self.clock.after(patience_s, self._give_up_on, name, instance.frozen_at)

    def wake(self, name: str) -> None:
        self.instances[name].wake()
        if (unit := self._unit_of(name)) and all(member.is_awake for member in unit.members):
            for member in unit.members:
                member.resume()

    def drain(self, name: str) -> None:
        """Its unit is replaced once it is empty."""
        if (unit := self._unit_of(name)) and unit.is_ready:
            self.record_event("drain", ", ".join(member.name for member in unit.members))
            self._leave(unit, Reason.DRAIN)

    def restart(self) -> None:
        self._to_restart = [unit.members[0].name for unit in self.units if unit.members]
        self._restart_next()

    def scale(self, instances: int, reason: str) -> None:
        kept = [unit for unit in self.units if not unit.is_retired]
        self.record_event("scale", f"{len(kept) * self.sizes.unit} to {instances}, as {reason}")
        while len(kept) * self.sizes.unit < instances:
            kept.append(unit := self._add_unit())
            self.clock.after(self._startup_s(), self._begin_life, unit)
        while len(kept) * self.sizes.unit > instances:
            unit = kept.pop(next_to_go(list(map(_standing, kept)), self.settings.scheduling))
            unit.is_retired = True
            if not unit.members:
                self._end_life(unit, unit.members)
            elif not unit.is_leaving:
                self._leave(unit, Reason.DRAIN)

    def _populate(self, names: Iterable[str]) -> None:
        for _ in range(self.sizes.first // self.sizes.unit):
            self._begin_life(self._add_unit())

    def _add_unit(self) -> VirtualUnit:
        taken = {unit.index for unit in self.units}
        pd_roles = [unit.pd_role for unit in self.units if not unit.is_retired]
        index = next(index for index in count() if index not in taken)
        unit = VirtualUnit(index, next_pd_role(pd_roles, self.settings.scheduling), self.clock.now)
        self.units.append(unit)
        return unit

    def _begin_life(self, unit: VirtualUnit) -> None:
        if unit.is_retired:
            return
        life, size = next(self._lives), self.sizes.unit
        names = [f"i{unit.index * size + rank}-{life}" for rank in range(size)]
        for name in names:
            self.add_instance(name, Unit(names[0], size, unit.pd_role))
        unit.members = [self.instances[name] for name in names]
        self._restart_next()

    def _end_life(self, unit: VirtualUnit, members: list[VirtualInstance]) -> None:
        if unit.members is not members:
            return
        for member in members:
            member.kill()
            self._leaving.pop(member.name, None)
        unit.members, unit.is_leaving = [], False
        if unit.is_retired:
            self.units.remove(unit)
            self._spent_s += self.clock.now - unit.added_at
            self._restart_next()
        else:
            self.clock.after(self._startup_s(), self._begin_life, unit)

    def _give_up_on(self, name: str, frozen_at: float) -> None:
        if self.instances[name].frozen_at == frozen_at:
            self._lose(name, "stopped answering heartbeats")

    def _lose(self, name: str, how: str) -> None:
        if not (self.instances[name].is_alive and (unit := self._unit_of(name))):
            return
        for member in unit.members:
            member.stall()
        self.instances[name].kill()
        self.record_event("death", f"{name} {how}")
        if survivors := [member.name for member in unit.members if member.is_alive]:
            self.record_event("failover", f"of {', '.join(survivors)}")
        self._leave(unit, Reason.FAILOVER)

    def _leave(self, unit: VirtualUnit, reason: Reason) -> None:
        unit.is_leaving = True
        self._leaving |= {member.name: reason for member in unit.members}
        self._announce_leavers()
        limit_s = self.settings.scheduling.time_to_leave_s(reason) + GRACE_S
        self.clock.after(limit_s, self._end_life, unit, unit.members)
        self._end_if_empty(unit)

    def _on_emptied(self, name: str) -> None:
        if unit := self._unit_of(name):
            self._emptied.add(name)
            self._end_if_empty(unit)

    def _end_if_empty(self, unit: VirtualUnit) -> None:
        if all(member.name in self._emptied or not member.is_alive for member in unit.members):
            self._end_life(unit, unit.members)

    def _restart_next(self) -> None:
        while self._to_restart and all(unit.is_ready or unit.is_retired for unit in self.units):
            self.drain(self._to_restart.pop(0))

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        loads = loads_of(self.scheduler.role.state, self.settings.scheduling, self.clock.now)
        instances = self.sizes.unit * sum(not unit.is_retired for unit in self.units)
        if scale := autoscaler.decide(loads, instances, self._startup_s(), self.clock.now):
            self.scale(*scale)
        self.clock.after(SAMPLE_S, self._autoscale, autoscaler)

    def _unit_of(self, name: str) -> VirtualUnit | None:
        return next((unit for unit in self.units if self.instances[name] in unit.members), None)

    def record_event(self, kind: EventKind, reason: str) -> None:
        self.events.append(RunEvent(round(self.clock.now, 1), kind, reason))


def _standing(unit: VirtualUnit) -> UnitLoad:
    return UnitLoad(unit.pd_role, unit.is_ready, sum(m.role.pool.held for m in unit.members))

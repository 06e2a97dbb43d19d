"""A simulated cluster whose units the production `Controller` starts, fails over and scales."""

import math
from collections.abc import Callable, Iterable
from itertools import count

from kvferry.protocol.actions import Action
from kvferry.protocol.events import EventKind
from kvferry.scheduler.autoscaler import SAMPLE_S, Autoscaler
from kvferry.scheduler.loads import model_load
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.slow.ejector import ReportSpeed
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.workloads.run import RunEvent
from kvferry.simulator.world import World, WorldSettings
from kvferry.supervisor import controller as c
from kvferry.supervisor.units import Incarnation, UnitState


def index_of(name: str) -> int:
    """An instance and its replacements have the same: i3-0 and i3-7 have 3."""
    return int(name[1:].partition("-")[0])


class SupervisedWorld(World):
    def __init__(
        self,
        settings: WorldSettings,
        sizes: InstanceCounts,
        startup_s: Callable[[], float],
        gateways: Iterable[str] = ("g",),
        kind: type[VirtualInstance] = VirtualInstance,
    ) -> None:
        """The first units are ready at once."""
        self.sizes = sizes
        self.controller = c.Controller(settings.scheduling, map(str, count()))
        self.units = self.controller.units
        self.events: list[RunEvent] = []
        self._startup_s = startup_s
        self._wake_at = math.inf
        self._instance_seconds = 0.0
        self._counted = (0.0, 0)
        """Until when they are counted, and how many units there have been since."""
        super().__init__(settings, (), gateways, kind)
        if sizes.autoscales:
            self._autoscale(Autoscaler(sizes, settings.size, settings.scheduling))

    def instance_seconds(self) -> float:
        """Starting and draining count too."""
        since, units = self._counted
        return self._instance_seconds + (self.clock.now - since) * units * self.sizes.unit

    def kill(self, name: str) -> None:
        self.controller.on_death(name, "it was killed", self.clock.now)
        self._reconcile()

    def freeze(self, name: str) -> None:
        if (instance := self.instances[name]).is_awake:
            for rank in self._ranks_with(name):
                rank.stall()
            instance.freeze()
            self.clock.after(self.network.heartbeat_timeout_s, self._miss, name, instance.frozen_at)

    def wake(self, name: str) -> None:
        self.instances[name].wake()
        if all(rank.is_awake for rank in self._ranks_with(name)):
            for rank in self._ranks_with(name):
                rank.resume()
        self.controller.on_link(name, self.instances[name].hello, self.clock.now)
        self._reconcile()

    def slow(self, name: str, factor: float = 10) -> None:
        """From now on its unit's steps take that many times as long as the profile says."""
        for rank in self._ranks_with(name):
            rank.set_profile(self.settings.profile.slowed(factor))

    def recover(self, name: str) -> None:
        self.slow(name, 1)

    def drain(self, name: str) -> None:
        """Its unit is replaced once it is empty."""
        if found := self.controller.find(name):
            self.controller.drain(found[0], "an operator asked", self.clock.now)
            self._reconcile()

    def restart(self) -> None:
        self.controller.restart_all()
        self._reconcile()

    def scale(self, instances: int, reason: str) -> None:
        held = {
            name: instance.role.pool.held
            for name, instance in self.instances.items()
            if instance.is_alive
        }
        self.controller.scale(instances, self.sizes.unit, held, reason, self.clock.now)
        self._reconcile()

    def record_event(self, kind: EventKind, reason: str) -> None:
        self.events.append(RunEvent(round(self.clock.now, 1), kind, reason))

    def _populate(self, names: Iterable[str]) -> None:
        for _ in range(self.sizes.first // self.sizes.unit):
            self.controller.add("instance", self.sizes.unit, "it is the start", self.clock.now)
        self._reconcile()

    def _reconcile(self) -> None:
        while actions := self.controller.reconcile(self.clock.now):
            for action in actions:
                self._perform(action)
        self._instance_seconds = self.instance_seconds()
        self._counted = self.clock.now, len(self.units)
        if self._wake_at != self.controller.wake_at < math.inf:
            self.clock.at(self.controller.wake_at, self._reconcile)
        self._wake_at = self.controller.wake_at

    def _act(self, action: Action) -> None:
        if isinstance(action, ReportSpeed):
            change = action.change
            kind: EventKind = "slow" if change.is_slow else "recover"
            self.record_event(kind, f"{change.instance}: {change.reason}")
        else:
            super()._act(action)

    def _perform(self, action: Action) -> None:
        match action:
            case c.StartUnit(unit):
                self.controller.on_started(unit, self.clock.now)
                if self.controller.membership.has_been_ready:
                    self.clock.after(self._startup_s(), self._finish_loading, unit, unit.current)
                else:
                    self._serve(unit)
            case c.StopUnit(unit):
                for rank in self._ranks_with(unit.members[0].id):
                    rank.kill()
                self.controller.on_stopped(unit, self.clock.now)
            case c.Died(name, cause):
                for rank in self._ranks_with(name):
                    rank.stall()
                self.instances[name].kill()
                self.record_event("death", f"{name}: {cause}")
            case c.Publish(membership) if membership.leaving != self._membership.leaving:
                self.publish(membership)
            case c.LogEvent("drain" | "failover" | "scale" as kind, subject, reason):
                self.record_event(kind, reason if kind == "scale" else f"{subject}: {reason}")

    def _finish_loading(self, unit: UnitState, incarnation: Incarnation) -> None:
        if not incarnation.is_gone:
            self._serve(unit)
            self._reconcile()

    def _serve(self, unit: UnitState) -> None:
        for member in unit.members:
            self.add_instance(member.id, unit.info, unit.pool)
            self.controller.on_link(member.id, self.instances[member.id].hello, self.clock.now)
            self.controller.on_serving(member.id, self.clock.now)

    def _miss(self, name: str, frozen_at: float) -> None:
        if self.instances[name].frozen_at == frozen_at:
            self.controller.on_link(name, None, self.clock.now)
            self._reconcile()

    def _on_emptied(self, name: str) -> None:
        self.controller.on_emptied(name)
        self._reconcile()

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        loads = model_load(self.scheduler.role, "", self.clock.now).pd_roles
        if scale := autoscaler.decide(
            loads, self.controller.num_instances, self._startup_s(), self.clock.now
        ):
            self.scale(*scale)
        self.clock.after(SAMPLE_S, self._autoscale, autoscaler)

    def _ranks_with(self, name: str) -> list[VirtualInstance]:
        """The instances of its unit, unless that is still loading or has been replaced."""
        members = found[0].members if (found := self.controller.find(name)) else []
        return [self.instances[member.id] for member in members if member.id in self.instances]

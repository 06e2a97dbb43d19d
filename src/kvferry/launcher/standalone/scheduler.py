"""`kvferry scheduler`: a scheduler and its supervisor, on one port."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import msgspec

from kvferry.launcher.checks import check_observers
from kvferry.launcher.standalone.admin import RegistryAdmin
from kvferry.launcher.standalone.probes import Probes
from kvferry.launcher.standalone.registry import Registry
from kvferry.launcher.standalone.role import RoleProcess, checked_address, new_id, race
from kvferry.launcher.standalone.settings import SchedulerRoleSettings
from kvferry.observe.bus import EventBus
from kvferry.observe.prometheus import Prometheus
from kvferry.processes import gc_frozen_after, map_link_buffers_apart
from kvferry.protocol import events
from kvferry.protocol.control import ModelLoad
from kvferry.protocol.errors import counted
from kvferry.protocol.types import ProcessInfo
from kvferry.rpc.addresses import WILDCARDS, split_address
from kvferry.rpc.config import CONTROL_ROUTE, PLACEMENT_ROUTE, RpcConfig
from kvferry.rpc.port import Port
from kvferry.scheduler.autoscaler import SAMPLE_S, Autoscaler
from kvferry.scheduler.config import SchedulerConfig
from kvferry.scheduler.main import SchedulerHost
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.scaling import InstanceCounts

log = logging.getLogger(__name__)

_DEFAULT_ADDRESS = "127.0.0.1:7400"
_MOST_UNITS = 1024
"""The most that it asks for without --max-instances."""


def run_scheduler_alone(settings: SchedulerRoleSettings) -> NoReturn:
    process = RoleProcess(settings.links, settings.logging)
    map_link_buffers_apart()
    process.run(StandaloneScheduler(settings, process).run())


class StandaloneScheduler:
    def __init__(self, settings: SchedulerRoleSettings, process: RoleProcess) -> None:
        check_observers(settings.observing)
        self._settings, self._process = settings, process
        size, policy, scheduling = settings.size, settings.policy.policy, settings.scheduling
        most = size.max_instances or max(size.min_instances or 0, _MOST_UNITS * size.unit_size)
        least = size.min_instances or size.unit_size
        self._sizes = InstanceCounts.of(
            None, 0, replace(size, min_instances=least, max_instances=most), scheduling
        )
        self._port = Port(checked_address(settings.address.listen or _DEFAULT_ADDRESS, "--listen"))
        host, _ = split_address(self._port.address)
        node = socket.gethostname() if host in WILDCARDS else host
        info = ProcessInfo("scheduler", node, os.getpid())
        rpc = RpcConfig(new_id("scheduler"), "", process.links, None, node, process=info)
        with gc_frozen_after():
            config = SchedulerConfig(rpc, policy, scheduling)
            self._scheduler = SchedulerHost(config, make_policy(policy, scheduling))
        bus = EventBus(settings.observing, prometheus=_SchedulerMetrics(self._is_leading))
        self._registry = registry = Registry(rpc, bus, policy, scheduling, self._is_leading)
        self._admin = RegistryAdmin(registry)
        # Gateways and instances must put the two in the same order among their peers.
        stamp = registry.channel.transport.hello.stamp
        self._scheduler.transport.hello = msgspec.structs.replace(rpc.hello, stamp=stamp)
        self._id = registry.embed("scheduler", rpc.id)

    async def run(self) -> None:
        """At SIGTERM it just exits, as gateways submit their queued requests to the next."""
        registry, scheduler, admin, port = self._registry, self._scheduler, self._admin, self._port
        async with (
            registry.bus.open(),
            registry.channel.transport.listen(port, CONTROL_ROUTE),
            scheduler.transport.listen(port, PLACEMENT_ROUTE),
        ):
            registry.channel.transport.join(scheduler.channel.transport)
            log.info("The scheduler %s listens on %s", self._id, port.address)
            await race(
                self._process.terminated.wait(),
                registry.run(admin.handle),
                scheduler.run(),
                port.run(Probes(lambda: None, admin.metrics).accept),
                self._keep_time(),
            )

    def _is_leading(self) -> bool:
        return self._scheduler.is_leading

    async def _keep_time(self) -> NoReturn:
        registry, autoscaler = self._registry, None
        while True:
            await asyncio.sleep(SAMPLE_S)
            registry.tick()
            status = await self._admin.status()
            if not self._is_leading():
                autoscaler = None
            elif autoscaler:
                self._advise(autoscaler)
            else:
                registry.bus.record("lead", self._id, "most of the cluster follows it")
                autoscaler = Autoscaler(self._sizes, self._settings.size, self._settings.scheduling)
                instances = registry.controller.num_instances
                registry.wanted_instances = min(max(instances, self._sizes.least), self._sizes.most)
            registry.bus.note_status(status)

    def _advise(self, autoscaler: Autoscaler) -> None:
        """It starts nothing itself. Whoever does reads `kvferry_desired_instances`."""
        registry, now = self._registry, time.monotonic()
        wanted = registry.wanted_instances
        startup_s = max(registry.controller.startup_s.values(), default=0.0)
        loads = next(iter(registry.loads.models.values()), ModelLoad()).pd_roles
        if scale := autoscaler.decide(loads, wanted, startup_s, now):
            registry.wanted_instances = scale.instances
            if self._settings.size.max_instances:
                wanted_now = counted(scale.instances, "instance")
                log.info("The cluster should have %s, as %s", wanted_now, scale.reason)


class _SchedulerMetrics(Prometheus):
    """Gateways and instances count their own events, and only the leader counts the cluster's."""

    def __init__(self, is_leading: Callable[[], bool]) -> None:
        super().__init__()
        self._is_leading = is_leading
        leading = self._gauge("scheduler_leading", "Whether most of the cluster follows it")
        leading.set_function(is_leading)

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Snapshot(time_s, queued) if not self._is_leading():
                super().observe(events.Snapshot(time_s, queued, []))
            case events.ClusterEvent() if not self._is_leading():
                pass
            case (
                events.ClusterEvent()
                | events.Snapshot()
                | events.LinesDropped()
                | events.EventsDropped()
            ):
                super().observe(event)

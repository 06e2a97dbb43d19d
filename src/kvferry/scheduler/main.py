"""The scheduler's process. A new one learns all that it needs from its peers."""

import asyncio
import secrets
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from kvferry.processes import gc_frozen_after
from kvferry.protocol import control
from kvferry.protocol.actions import TICK_S, Action
from kvferry.protocol.admin import InstanceUsage
from kvferry.protocol.control import Loads, ModelLoad
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import Phase
from kvferry.rpc.transport import Transport
from kvferry.scheduler.autoscaler import loads_of
from kvferry.scheduler.config import SchedulerConfig
from kvferry.scheduler.drain import ReportEmptied
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.pools import PoolSchedulers
from kvferry.scheduler.slow.ejector import ReportSpeed
from kvferry.scheduler.view import InstanceView


async def run_scheduler(config: SchedulerConfig) -> None:
    rpc = config.rpc
    with gc_frozen_after():
        host = SchedulerHost(config, make_policy(config.policy, config.scheduling))
    async with host.transport.listen(rpc.listen_address()) as address, asyncio.TaskGroup() as tasks:
        host.channel.transport.hello = replace(rpc.hello, address=address)
        tasks.create_task(rpc.link_to_supervisors(host.channel))
        await host.run()


class SchedulerHost:
    """Runs `PoolSchedulers` on real links and the real clock."""

    def __init__(self, config: SchedulerConfig, policy: Policy) -> None:
        rpc, self._settings = config.rpc, config.scheduling
        self._scheduler = PoolSchedulers(self._settings, type(policy), secrets.randbits(62))
        hello = replace(rpc.hello, stamp=time.time())
        self.transport = Transport(hello, self._scheduler, self._on_action, rpc.links, rpc.secret)
        self.channel = rpc.control_channel(self._handle, self._on_link)
        self._reachable: control.Reachable | None = None

    @property
    def is_leading(self) -> bool:
        return self._scheduler.is_leading

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.transport.keep_time())
            scheduler = self._scheduler
            while True:
                await asyncio.sleep(TICK_S)
                known, reach = frozenset(scheduler.instances), list(scheduler.reach.values())
                reachable = control.Reachable(
                    known.intersection(*reach), known & set().union(*reach)
                )
                if reach and reachable != self._reachable:
                    self._reachable = reachable
                    self.channel.notify_all(reachable)

    async def _handle(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Membership():
                # One that has been told to exit is no longer listed as leaving either.
                self.transport.keep_only(call.instances.values())
                actions = self._scheduler.drain(call.leaving, time.monotonic(), call.grace_s)
                self.transport.perform(actions)
            case control.GetLoads():
                return self._loads()
        return None

    def _loads(self) -> Loads:
        pools, models = self._scheduler.pools, dict[str, ModelLoad]()
        for pool, one in pools.items():
            others = models.get(pool.model, ModelLoad())
            loads = loads_of(one.state, self._settings, time.monotonic())
            pd_roles = {role: load + others.pd_roles.get(role, 0) for role, load in loads.items()}
            models[pool.model] = ModelLoad(others.queued + one.state.queued, pd_roles)
        usage = {id: _usage(instance) for id, instance in self._scheduler.instances.items()}
        slow = frozenset(id for one in pools.values() for id in one.ejector.slow_instances)
        return Loads(models, usage, slow)

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        self._reachable = None

    def _on_action(self, action: Action) -> None:
        match action:
            case ReportEmptied(instance):
                self.channel.notify_all(control.Emptied(instance))
            case ReportSpeed(change):
                self.channel.notify_all(change)


def _usage(instance: InstanceView) -> InstanceUsage:
    load = instance.load
    return InstanceUsage(
        running=sum(resident.phase is Phase.RUNNING for resident in load.residents),
        waiting=instance.waiting,
        blocks_held=load.blocks_held,
        blocks_cached=load.blocks_cached,
        blocks_swapped=load.blocks_swapped,
    )

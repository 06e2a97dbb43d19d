"""The scheduler's process. A new one learns all that it needs from its peers."""

import asyncio
import secrets
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from kvferry.processes import gc_frozen_after
from kvferry.protocol import control
from kvferry.protocol.actions import TICK_S, Action
from kvferry.protocol.messages import Hello
from kvferry.rpc.transport import Transport
from kvferry.scheduler.config import SchedulerConfig
from kvferry.scheduler.drain import ReportEmptied
from kvferry.scheduler.loads import cluster_loads
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.pools import PoolSchedulers
from kvferry.scheduler.slow.ejector import ReportSpeed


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
        rpc = config.rpc
        self._scheduler = PoolSchedulers(config.scheduling, type(policy), secrets.randbits(62))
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
                self.transport.perform(self._scheduler.follow(call, time.monotonic()))
            case control.GetLoads():
                return cluster_loads(self._scheduler, time.monotonic())
        return None

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        self._reachable = None

    def _on_action(self, action: Action) -> None:
        match action:
            case ReportEmptied(instance):
                self.channel.notify_all(control.Emptied(instance))
            case ReportSpeed(change):
                self.channel.notify_all(change)

"""An instance's process: it loads its engine, registers with its supervisors, and serves."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from kvferry.engines.plan import engine_kind
from kvferry.engines.rendezvous import Rendezvous
from kvferry.engines.stream_engine import StreamEngine
from kvferry.instance.config import InstanceConfig
from kvferry.instance.host import InstanceHost
from kvferry.instance.step_host import StepHost
from kvferry.instance.stream_host import StreamHost
from kvferry.observe.buffer import EventBuffer
from kvferry.processes import gc_frozen_after
from kvferry.protocol import control
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import Event
from kvferry.protocol.messages import Hello
from kvferry.rpc.port import Port

log = logging.getLogger(__name__)


async def run_instance(config: InstanceConfig, terminated: asyncio.Event) -> None:
    with gc_frozen_after():
        kind = await asyncio.to_thread(engine_kind, config.plan.settings)
    if await asyncio.to_thread(kind.fingerprint, config.plan) != config.pool.fingerprint:
        raise UsageError(
            f"The files of {config.plan.model.name} on this node aren't those that the server "
            "started with: their weights or their config differ."
        )
    rpc, server = config.rpc, InstanceServer(config)
    await server.load()
    async with server.serving(), asyncio.TaskGroup() as tasks:
        tasks.create_task(rpc.link_to_supervisors(server.channel))
        await server.channel.notify_when(terminated, lambda: control.Draining.at_sigterm(rpc.id))


class InstanceServer:
    host: InstanceHost

    def __init__(self, config: InstanceConfig, port: Port | None = None) -> None:
        self.config = config
        self.channel = config.rpc.control_channel(self._handle, self._on_link)
        self.engine_cleanup = AsyncExitStack()
        self._port = port
        self._events = EventBuffer(lambda got: self.channel.notify_leader(control.Reported(got)))

    async def load(self) -> None:
        config, plan = self.config, self.config.plan
        log.info("Loading the %s engine on %s", plan.settings.engine, config.assignment)
        is_rank = plan.settings.enable_expert_parallel and config.unit.size > 1
        rank = Rendezvous(config.rpc, config.unit, config.rank) if is_rank else None
        load = engine_kind(plan.settings).load
        engine = await asyncio.to_thread(load, plan, config.assignment, rank)
        report = self._report if config.observe else lambda _: None
        if isinstance(engine, StreamEngine):
            self.engine_cleanup.push_async_callback(engine.close)
            capacity = await engine.open(config.rpc.make_folder())
            self.host = StreamHost(config, engine, capacity, report, self._port)
        else:
            self.host = StepHost(config, engine, report, self._port)
        if reason := self.host.capacity.recompute_reason:
            log.warning("Its KV can't move, as %s. A request that moves is recomputed.", reason)
        if config.unit.pd_role != "mixed" and not self.host.capacity.moves_blocks:
            raise UsageError("--disaggregate needs KV that can move, and this engine's can't.")

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Until the block is cancelled, or something fails."""
        host, channel, rpc = self.host, self.channel, self.config.rpc
        if rpc.links.output_queue == "rayqueue":
            from kvferry.rpc.rayqueue import outbox

            host.transport.redirect = outbox
        async with host.serving(), asyncio.TaskGroup() as tasks:
            channel.transport.hello = host.transport.hello
            tasks.create_task(
                channel.notify_when(
                    host.peers_lost, lambda: control.PeersLost(host.peers_lost_reason)
                )
            )
            yield

    def _report(self, event: Event) -> None:
        self._events.report(event)

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        pass

    async def _handle(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Flush(writes):
                if writes and self.host.store:
                    await self.host.store.flush()
                self._events.flush()
            case control.TakeCopies():
                return self.host.copy_log.take()
            case control.DigestBlocks(hashes):
                return await self.host.digest_blocks(hashes)
        return None

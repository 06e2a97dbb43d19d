"""An instance's process: it loads its engine, registers with the supervisor, and serves."""

import asyncio
import logging
from dataclasses import replace
from typing import NoReturn

import msgspec

from kvferry.engines.plan import engine_kind
from kvferry.engines.rendezvous import Rendezvous
from kvferry.engines.stream_engine import StreamEngine
from kvferry.instance.config import InstanceConfig
from kvferry.instance.host import InstanceHost
from kvferry.instance.step_host import StepHost
from kvferry.instance.stream_host import StreamHost
from kvferry.observe.buffer import EventBuffer
from kvferry.processes import gc_frozen_after
from kvferry.protocol.control import (
    Call,
    DigestBlocks,
    Flush,
    PeersLost,
    Reported,
    TakeCopies,
    Terminating,
)
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import Report
from kvferry.protocol.messages import SUPERVISOR

log = logging.getLogger(__name__)


async def run_instance(config: InstanceConfig, terminated: asyncio.Event) -> NoReturn:
    async def handle(peer: str, call: Call) -> object:
        match call:
            case Flush(writes):
                if writes and instance.store:
                    await instance.store.flush()
                events.flush()
            case TakeCopies():
                return instance.copy_log.take()
            case DigestBlocks(hashes):
                return await instance.digest_blocks(hashes)
        return None

    channel = config.rpc.control_channel(handle)
    events = EventBuffer(lambda batch: channel.notify(SUPERVISOR, Reported(batch)))
    instance = await _load(config, events.report if config.observe else lambda _: None)
    if reason := instance.capacity.recompute_reason:
        log.warning("Its KV can't move, as %s. A request that moves is recomputed.", reason)
    if config.unit.pd_role != "mixed" and not instance.capacity.moves_blocks:
        raise UsageError("--disaggregate needs KV that can move, and this engine's can't.")
    if config.rpc.links.output_queue == "rayqueue":
        from kvferry.rpc.rayqueue import outbox

        instance.transport.redirect = outbox
    async with instance.serving(), asyncio.TaskGroup() as tasks:
        channel.transport.hello = instance.transport.hello
        tasks.create_task(channel.notify_when(terminated, Terminating))
        tasks.create_task(
            channel.notify_when(instance.peers_lost, lambda: PeersLost(instance.peers_lost_reason))
        )
        await channel.transport.dial(config.rpc.supervisor)


async def _load(config: InstanceConfig, report: Report) -> InstanceHost:
    plan, rpc = config.plan, config.rpc
    log.info("Loading the %s engine on %s", plan.settings.engine, config.assignment)
    with gc_frozen_after():
        kind = await asyncio.to_thread(engine_kind, plan.settings)
    is_rank = plan.settings.enable_expert_parallel and config.unit.size > 1
    rank = Rendezvous(rpc, config.unit, config.rank) if is_rank else None
    engine = await asyncio.to_thread(kind.load, plan, config.assignment, rank)
    # Its peers compare this with their own, and so refuse a node that has other weights.
    rpc = replace(rpc, fingerprint=await asyncio.to_thread(kind.fingerprint, plan))
    config = msgspec.structs.replace(config, rpc=rpc)
    if isinstance(engine, StreamEngine):
        return StreamHost(config, engine, await engine.open(rpc.make_folder()), report)
    return StepHost(config, engine, report)

"""Playing an instance."""

import asyncio
import logging
from typing import NoReturn

from kvferry.engines.plan import engine_kind
from kvferry.engines.rendezvous import Rendezvous
from kvferry.engines.stream_engine import StreamEngine
from kvferry.instance.host import Instance
from kvferry.instance.settings import InstanceConfig
from kvferry.instance.step_host import SteppingInstance
from kvferry.instance.stream_host import StreamingInstance
from kvferry.launcher.process_spec import ProcessSpec
from kvferry.observe.buffer import EventBuffer
from kvferry.processes import loading_for_good
from kvferry.protocol.control import Call, Flush, Reported, Stranded
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import Event, Report
from kvferry.protocol.messages import SUPERVISOR
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.control_channel import ControlChannel, give_notice

log = logging.getLogger(__name__)


async def play_instance(spec: ProcessSpec, terminated: asyncio.Event) -> NoReturn:
    """It calls the supervisor once it can serve."""
    links = spec.settings.links

    async def answer(peer: str, call: Call) -> None:
        if isinstance(call, Flush):
            if call.writes and instance.store:
                await instance.store.flush()
            events.flush()

    calls = ControlChannel(spec.hello, answer, lambda *_: None, links, spec.secret)
    events = EventBuffer(lambda batch: calls.tell(SUPERVISOR, Reported(batch)))
    instance = await _load(spec, events.report if spec.settings.observing.observe else _ignore)
    if spec.unit.pd_role != "mixed" and not instance.capacity.moves_blocks:
        raise UsageError("--disaggregate needs KV that can move, and this engine's can't.")
    if links.output_queue == "rayqueue":
        from kvferry.rpc.rayqueue import outbox

        instance.transport.redirect = outbox
    if not spec.host:  # Only now, since a folder may be deleted during a long load.
        spec.make_folder()
    async with instance.serving(spec.listens_at), asyncio.TaskGroup() as tasks:
        calls.transport.hello = instance.transport.hello
        tasks.create_task(give_notice(terminated, calls))
        tasks.create_task(give_notice(instance.stranded, calls, lambda: Stranded(instance.lack)))
        await calls.transport.dial(spec.supervisor)


async def _load(spec: ProcessSpec, report: Report) -> Instance:
    plan, assignment, settings, secret = spec.plan, spec.assignment, spec.settings, spec.secret
    log.info("Loading the %s engine on %s", plan.settings.engine, assignment)
    with loading_for_good():
        kind = await asyncio.to_thread(engine_kind, plan.settings)
    is_rank = plan.settings.enable_expert_parallel and spec.unit.size > 1
    engine = await asyncio.to_thread(
        kind.load, plan, assignment, Rendezvous(spec) if is_rank else None
    )
    config = InstanceConfig(
        spec.id,
        spec.unit,
        await asyncio.to_thread(kind.fingerprint, plan),
        secret,
        spec.host or LOOPBACK,
        next(iter(assignment.devices), "cpu"),
        settings.instance,
        settings.links,
        settings.transfer,
        settings.store,
        report,
    )
    if isinstance(engine, StreamEngine):
        spec.make_folder()
        return StreamingInstance(config, engine, await engine.open(spec.folder))
    return SteppingInstance(config, engine)


def _ignore(event: Event) -> None:
    pass

"""Playing an instance."""

import asyncio
import logging
from typing import NoReturn

from kvferry.engines.plan import engine_kind
from kvferry.instance.instance import Instance
from kvferry.instance.settings import Post
from kvferry.instance.stepping import SteppingInstance
from kvferry.instance.streaming import StreamingInstance
from kvferry.links.calls import Calls
from kvferry.observe.buffer import EventBuffer
from kvferry.protocol.addresses import LOOPBACK
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import Event, Report
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.questions import Flush, Question, Reported, Stranded
from kvferry.protocol.streams import StreamEngine
from kvferry.runtime.launch import Launch
from kvferry.runtime.loading import loading_for_good
from kvferry.runtime.roles.meeting import Meeting
from kvferry.runtime.roles.notice import give_notice

log = logging.getLogger(__name__)


async def play_instance(launch: Launch, terminated: asyncio.Event) -> NoReturn:
    """It calls the supervisor once it can serve."""
    links = launch.settings.links

    async def answer(peer: str, question: Question) -> None:
        if isinstance(question, Flush):
            if question.writes and instance.shelf:
                await instance.shelf.flush()
            events.flush()

    calls = Calls(launch.hello, answer, lambda *_: None, links, launch.secret)
    events = EventBuffer(lambda batch: calls.tell(SUPERVISOR, Reported(batch)))
    instance = await _load(launch, events.report if launch.settings.observing.observe else _ignore)
    if launch.unit.side != "mixed" and not instance.capacity.moves_blocks:
        raise UsageError("--disaggregate needs KV that can move, and this engine's can't.")
    if links.output_queue == "rayqueue":
        from kvferry.links.rayqueue import outbox

        instance.board.detour = outbox
    if not launch.host:  # Only now, since a folder may be deleted during a long load.
        launch.make_folder()
    async with instance.serving(launch.listens_at), asyncio.TaskGroup() as tasks:
        calls.board.hello = instance.board.hello
        tasks.create_task(give_notice(terminated, calls))
        tasks.create_task(give_notice(instance.stranded, calls, lambda: Stranded(instance.lack)))
        await calls.board.dial(launch.supervisor)


async def _load(launch: Launch, report: Report) -> Instance:
    plan, seat, settings, secret = launch.plan, launch.seat, launch.settings, launch.secret
    log.info("Loading the %s engine on %s", plan.settings.engine, seat)
    with loading_for_good():
        kind = await asyncio.to_thread(engine_kind, plan.settings)
    is_rank = plan.settings.enable_expert_parallel and launch.unit.size > 1
    engine = await asyncio.to_thread(kind.load, plan, seat, Meeting(launch) if is_rank else None)
    post = Post(
        launch.id,
        launch.unit,
        await asyncio.to_thread(kind.fingerprint, plan),
        secret,
        launch.host or LOOPBACK,
        next(iter(seat.devices), "cpu"),
        settings.instance,
        settings.links,
        settings.transfer,
        settings.store,
        report,
    )
    if isinstance(engine, StreamEngine):
        launch.make_folder()
        return StreamingInstance(post, engine, await engine.open(launch.folder))
    return SteppingInstance(post, engine)


def _ignore(event: Event) -> None:
    pass

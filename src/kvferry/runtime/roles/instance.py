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
from kvferry.protocol.addresses import LOOPBACK
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.questions import Terminating
from kvferry.protocol.streams import StreamEngine
from kvferry.runtime.launch import Launch

log = logging.getLogger(__name__)


async def play_instance(launch: Launch, terminated: asyncio.Event) -> NoReturn:
    """It calls the supervisor once it can serve."""
    instance, links = await _load(launch), launch.settings.links
    if links.output_queue == "rayqueue":
        from kvferry.links.rayqueue import outbox

        instance.board.detour = outbox
    async with instance.serving(launch.listens_at), asyncio.TaskGroup() as tasks:
        is_linked = asyncio.Event()
        calls = Calls(
            instance.board.hello,
            lambda peer, question: asyncio.sleep(0),
            lambda peer, hello: is_linked.set() if hello else is_linked.clear(),
            links,
            launch.secret,
        )

        async def ask_to_be_drained() -> None:
            await terminated.wait()
            await is_linked.wait()
            calls.tell(SUPERVISOR, Terminating())

        tasks.create_task(ask_to_be_drained())
        await calls.board.dial(launch.supervisor)


async def _load(launch: Launch) -> Instance:
    plan, seat, settings, secret = launch.plan, launch.seat, launch.settings, launch.secret
    log.info("Loading the %s engine on %s", plan.settings.engine, seat)
    kind = await asyncio.to_thread(engine_kind, plan.settings)
    engine = await asyncio.to_thread(kind.load, plan, seat)
    post = Post(
        launch.id,
        await asyncio.to_thread(kind.fingerprint, plan),
        secret,
        launch.host or LOOPBACK,
        next(iter(seat.devices), "cpu"),
        settings.instance,
        settings.links,
        settings.transfer,
    )
    if isinstance(engine, StreamEngine):
        launch.make_folder()
        return StreamingInstance(post, engine, await engine.open(launch.folder))
    return SteppingInstance(post, engine)

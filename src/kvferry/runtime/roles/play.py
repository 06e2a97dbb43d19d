"""The life of a process that the supervisor has started, whether as a child or as an actor."""

import asyncio
import logging
import textwrap
from collections.abc import Callable

from kvferry.protocol.errors import EngineError, PeerError, UsageError, first_of
from kvferry.runtime.launch import Launch
from kvferry.runtime.process import PREFIXES

log = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return textwrap.indent(super().format(record), PREFIXES.get(record.levelno, ""))


async def play(
    launch: Launch,
    terminated: asyncio.Event,
    settle_in: Callable[[Launch], Launch] = lambda same: same,
) -> int:
    """Returns an exit code once the role has failed, and has said why."""
    (handler := logging.StreamHandler()).setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], force=True)
    is_debug = launch.settings.logging.log_level == "debug"
    logging.getLogger("kvferry").setLevel(logging.DEBUG if is_debug else logging.INFO)
    try:
        await _play(await asyncio.to_thread(settle_in, launch), terminated)
    except Exception as group:
        error = first_of(group)
        if isinstance(error, UsageError | EngineError | PeerError):
            log.error("%s", error)
        else:
            log.error("The %s failed", launch.role, exc_info=error)
        return 2 if isinstance(error, UsageError | PeerError) else 1
    return 1


async def _play(launch: Launch, terminated: asyncio.Event) -> None:
    match launch.role:  # Each imports only what it needs, and so starts sooner.
        case "instance":
            from kvferry.runtime.roles.instance import play_instance

            await play_instance(launch, terminated)
        case "gateway":
            from kvferry.runtime.roles.gateway import play_gateway

            await play_gateway(launch, terminated)
        case "scheduler":
            from kvferry.runtime.roles.scheduler import play_scheduler

            await play_scheduler(launch)

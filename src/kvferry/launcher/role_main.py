"""The life of a process that the supervisor has started, whether as a child or as an actor."""

import asyncio
import logging
import textwrap
from collections.abc import Callable

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.runtime import PREFIXES
from kvferry.protocol.errors import EngineError, PeerError, UsageError, first_of

log = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return textwrap.indent(super().format(record), PREFIXES.get(record.levelno, ""))


async def play(
    spec: ProcessSpec,
    terminated: asyncio.Event,
    settle_in: Callable[[ProcessSpec], ProcessSpec] = lambda same: same,
) -> int:
    """Returns an exit code once the role has failed, and has said why."""
    (handler := logging.StreamHandler()).setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], force=True)
    is_debug = spec.settings.logging.log_level == "debug"
    logging.getLogger("kvferry").setLevel(logging.DEBUG if is_debug else logging.INFO)
    try:
        await _play(await asyncio.to_thread(settle_in, spec), terminated)
    except Exception as group:
        error = first_of(group)
        if isinstance(error, UsageError | EngineError | PeerError):
            log.error("%s", error)
        else:
            log.error("The %s failed", spec.role, exc_info=error)
        return 2 if isinstance(error, UsageError | PeerError) else 1
    return 1


async def _play(spec: ProcessSpec, terminated: asyncio.Event) -> None:
    match spec.role:  # Each imports only what it needs, and so starts sooner.
        case "instance":
            from kvferry.instance.main import play_instance

            await play_instance(spec, terminated)
        case "gateway":
            from kvferry.gateway.main import play_gateway

            await play_gateway(spec, terminated)
        case "scheduler":
            from kvferry.scheduler.main import play_scheduler

            await play_scheduler(spec)

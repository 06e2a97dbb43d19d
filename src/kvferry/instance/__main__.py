"""An instance's process. It reads its `Launch` from standard input, and lives until that closes."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from kvferry.engines.plan import engine_kind
from kvferry.instance.instance import Instance
from kvferry.instance.settings import Launch
from kvferry.instance.stepping import SteppingInstance
from kvferry.instance.streaming import StreamingInstance
from kvferry.protocol.engine import Engine
from kvferry.protocol.errors import EngineError, UsageError
from kvferry.protocol.streams import StreamEngine

log = logging.getLogger("kvferry.instance")


def main() -> NoReturn:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kvferry").setLevel(logging.INFO)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_follow_parent, args=(launch,), daemon=True).start()
    try:
        log.info("Loading the %s engine on %s", launch.plan.settings.engine, launch.seat)
        kind = engine_kind(launch.plan.settings)
        engine = kind.load(launch.plan, launch.seat)
        uvloop.new_event_loop().run_until_complete(
            _serve(launch, kind.fingerprint(launch.plan), engine)
        )
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UsageError | EngineError):
            log.error("%s", error)
        else:
            log.exception("The instance failed", exc_info=error)
        # A normal exit would wait for the engine's thread, which may be stuck.
        os._exit(2 if isinstance(error, UsageError) else 1)
    os._exit(1)


async def _serve(launch: Launch, fingerprint: str, engine: Engine | StreamEngine) -> None:
    instance: Instance
    if isinstance(engine, StreamEngine):
        capacity = await engine.open(launch.folder)
        instance = StreamingInstance(launch, fingerprint, engine, capacity)
    else:
        instance = SteppingInstance(launch, fingerprint, engine)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, instance.ask_to_drain)
    await instance.serve()


def _follow_parent(launch: Launch) -> NoReturn:
    """The pipe closes however the parent ends, on any POSIX system."""
    sys.stdin.buffer.read()
    shutil.rmtree(launch.folder, ignore_errors=True)
    with suppress(OSError):
        Path(launch.folder).parent.rmdir()  # The last one out removes the server's folder.
    os._exit(0)


if __name__ == "__main__":
    main()

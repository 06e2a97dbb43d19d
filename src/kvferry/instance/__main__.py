"""An instance's process. It reads its `Launch` from standard input, and lives until that closes."""

import asyncio
import logging
import os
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
from kvferry.protocol.errors import UsageError

log = logging.getLogger("kvferry.instance")


def main() -> NoReturn:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kvferry").setLevel(logging.INFO)
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_follow_parent, args=(launch,), daemon=True).start()
    try:
        log.info("Loading the %s engine on %s", launch.plan.settings.engine, launch.seat.device)
        kind = engine_kind(launch.plan.settings)
        engine = kind.load(launch.plan, launch.seat)
        uvloop.run(_serve(Instance(launch, engine, kind.fingerprint(launch.plan))))
    except UsageError as error:
        log.error("%s", error)
        os._exit(2)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        log.exception("The instance failed", exc_info=error)
    # A normal exit would wait for the engine's thread, which may be stuck.
    os._exit(1)


async def _serve(instance: Instance) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, instance.ask_to_drain)
    await instance.serve()


def _follow_parent(launch: Launch) -> NoReturn:
    """The pipe closes however the parent ends, on any POSIX system."""
    sys.stdin.buffer.read()
    socket_path = Path(launch.socket_path)
    socket_path.unlink(missing_ok=True)
    with suppress(OSError):
        socket_path.parent.rmdir()  # The last one out removes the folder.
    os._exit(0)


if __name__ == "__main__":
    main()

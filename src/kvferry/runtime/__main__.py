"""A child process. It reads its `Launch` from standard input, and lives until that closes.

Its argument is only there to be seen in a list of processes.
"""

import asyncio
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

from kvferry.runtime.launch import Launch
from kvferry.runtime.roles.play import play


async def _run(launch: Launch) -> NoReturn:
    terminated = asyncio.Event()
    if launch.role != "scheduler":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    # A normal exit would wait for the engine's thread, which may be stuck.
    os._exit(await play(launch, terminated))


def _follow_parent(launch: Launch) -> NoReturn:
    """The pipe closes however the parent ends, on any POSIX system."""
    sys.stdin.buffer.read()
    shutil.rmtree(launch.folder, ignore_errors=True)
    with suppress(OSError):  # The last one out removes the server's folder.
        (Path(launch.folder).parent / "link").unlink(missing_ok=True)
        Path(launch.folder).parent.rmdir()
    os._exit(0)


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_follow_parent, args=(launch,), daemon=True).start()
    uvloop.run(_run(launch))


if __name__ == "__main__":
    main()

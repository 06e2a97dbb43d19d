"""A child process. It reads its `ProcessSpec` from standard input, and lives until that closes.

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

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.role_main import play


async def _run(spec: ProcessSpec) -> NoReturn:
    terminated = asyncio.Event()
    if spec.role != "scheduler":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    # A normal exit would wait for the engine's thread, which may be stuck.
    os._exit(await play(spec, terminated))


def _follow_parent(spec: ProcessSpec) -> NoReturn:
    """The pipe closes however the parent ends, on any POSIX system."""
    sys.stdin.buffer.read()
    shutil.rmtree(spec.folder, ignore_errors=True)
    with suppress(OSError):  # The last one out removes the server's folder.
        (Path(spec.folder).parent / "link").unlink(missing_ok=True)
        Path(spec.folder).parent.rmdir()
    os._exit(0)


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=ProcessSpec)
    threading.Thread(target=_follow_parent, args=(spec,), daemon=True).start()
    uvloop.run(_run(spec))


if __name__ == "__main__":
    main()

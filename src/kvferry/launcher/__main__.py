"""A child process, which gets its `ProcessSpec` from its parent.

Its one argument is its role, which is only there to be seen in a list of processes.
"""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from kvferry.gateway.response_store.settings import PRIVATE_FOLDER
from kvferry.launcher.roles import ProcessSpec, run_role
from kvferry.processes import follow_parent
from kvferry.rpc.framing import receive_frame


def main() -> None:
    folders: list[Path] = []
    with follow_parent(lambda: list(map(_remove_files, folders))) as parent:
        spec = msgspec.json.decode(receive_frame(parent), type=ProcessSpec)
    folders.append(Path(spec.config.rpc.folder))
    uvloop.run(_run(spec))


async def _run(spec: ProcessSpec) -> NoReturn:
    terminated = asyncio.Event()
    if spec.role != "scheduler":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    # A normal exit would wait for the engine's thread, which may be stuck.
    os._exit(await run_role(spec, terminated))


def _remove_files(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(folder.parent / PRIVATE_FOLDER, ignore_errors=True)
    with suppress(OSError):  # The last process to end removes the server's folder.
        (folder.parent / "link").unlink(missing_ok=True)
        folder.parent.rmdir()


if __name__ == "__main__":
    main()

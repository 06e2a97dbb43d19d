"""A Unix socket in the temp folder, which a cleaner may empty while the server runs."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

log = logging.getLogger(__name__)

Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_CHECK_S = 1.0


def make_private_folder(folder: Path) -> None:
    """Checks the owner too, since any user may take the name of a folder that was deleted."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "It belongs to another user", str(folder))


@asynccontextmanager
async def listen_at_path(accept: Accept, path: Path) -> AsyncIterator[None]:
    """Binds again whenever the file is gone. Open connections don't need it."""
    server = await asyncio.start_unix_server(accept, str(path))

    async def restore() -> NoReturn:
        nonlocal server
        while True:
            await asyncio.sleep(_CHECK_S)
            try:
                if not path.exists():  # noqa: ASYNC240 - one stat, on a local file system
                    server.close()
                    make_private_folder(path.parent)
                    server = await asyncio.start_unix_server(accept, str(path))
                    log.warning("The socket %s was deleted, and has been made again", path)
            except OSError as error:
                log.warning("The socket %s was deleted, and can't be made again: %s", path, error)

    restoring = asyncio.create_task(restore())
    try:
        yield
    finally:
        restoring.cancel()
        server.close()

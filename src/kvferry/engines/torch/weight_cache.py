"""The folder of converted weights, and what is deleted from it."""

import errno
import fcntl
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

log = logging.getLogger(__name__)

_UNUSED_BYTES = 20 << 30
"""How much is kept of the weights that no process uses."""
_SPARE_BYTES = 1 << 30
"""A cache mustn't take the last of a disk."""


def entry_lock(path: Path, timeout_s: float = -1) -> FileLock:
    """The lock that is held while an entry is made, taken into use or deleted."""
    return FileLock(path.with_suffix(".lock"), timeout_s)


def take_into_use(path: Path) -> None:
    """The file stays open and locked until the process ends, however it ends."""
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    with suppress(OSError):  # It may be another user's.
        os.utime(path)


def make_room(folder: Path, needed_bytes: int) -> None:
    """Delete unused weights, the least recently loaded first. Raises `OSError` without room."""

    def has_room() -> bool:
        return shutil.disk_usage(folder).free >= needed_bytes + _SPARE_BYTES

    for partial in folder.glob("*.partial"):  # of conversions that were killed
        _delete_if_unused(partial)
    unused = sorted(_unused(folder))
    kept_bytes = sum(size for _, size, _ in unused)
    for _, size, path in unused:
        if kept_bytes > _UNUSED_BYTES or not has_room():
            _delete_if_unused(path)
            kept_bytes -= size
    if not has_room():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _unused(folder: Path) -> list[tuple[float, int, Path]]:
    """When each was last loaded, its size, and its path."""
    found = []
    for path in folder.glob("*.pt"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found.append((path.stat().st_mtime, path.stat().st_size, path))
    return found


def _delete_if_unused(path: Path) -> None:
    with suppress(OSError), entry_lock(path, timeout_s=0), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        log.info("Deleted the unused weights %s", path)

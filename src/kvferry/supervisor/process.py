"""A process of the cluster, and where it runs."""

import asyncio
import logging
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

log = logging.getLogger(__name__)

PREFIXES = {logging.DEBUG: "Debug: ", logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
"""A line of a process's output that starts so is logged at that level, and any other as info."""

_LINES_KEPT = 20


class Location(NamedTuple):
    """A node, or one device of it."""

    node: str
    device: str | None = None

    def covers(self, node: str | None, devices: Collection[str]) -> bool:
        return node == self.node and (self.device is None or self.device in devices)

    def __str__(self) -> str:
        return f"{self.device} of {self.node}" if self.device else self.node


class Process:
    """Each runtime extends this. As it is, it stands for one that the supervisor didn't start."""

    def __init__(self, id: str, node: str, pid: int, devices: tuple[str, ...] = ()) -> None:
        self.id = id
        self.node = node
        self.pid = pid
        self.devices = devices
        self.exit_code: int | None = None
        self.last_lines: deque[str] = deque(maxlen=_LINES_KEPT)

    async def wait(self) -> str:
        """Returns how it ended."""
        return await asyncio.Future[str]()

    async def end(self) -> None:
        """It has nothing to save, so it is simply killed."""

    def _log_line(self, line: str) -> None:
        if line:
            level = next((n for n, p in PREFIXES.items() if line.startswith(p)), logging.INFO)
            self.last_lines.append(line := line.removeprefix(PREFIXES.get(level, "")))
            log.log(level, "%s: %s", self.id, line)

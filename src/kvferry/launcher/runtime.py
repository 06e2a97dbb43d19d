"""A runtime starts processes, on this machine or on Ray, and reports how they end."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Set
from typing import NamedTuple, Protocol

from kvferry.launcher.roles import PREFIXES, ProcessSpec

log = logging.getLogger(__name__)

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
    """Each runtime extends this. As it is, it stands for a role in the supervisor's process."""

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


class Runtime(Protocol):
    @property
    def host(self) -> str | None:
        """This node's address, unless the cluster is one machine."""

    @property
    def gpus(self) -> int | None:
        """How many the cluster has, unless it is one machine."""

    @property
    def machines(self) -> int:
        """How many it had at the start."""

    async def locations(self) -> set[Location]:
        """The nodes that there are, and those of their devices that it knows of."""

    async def place(
        self, unit: list[ProcessSpec], cordons: Set[Location], on_waiting: Callable[[str], None]
    ) -> list[Process]:
        """Start a whole unit once its resources are free, and meanwhile say what is lacking.

        `cordons` may change meanwhile. Raises `OSError` at a failure that may pass.
        """

    async def lift(self, cordons: Set[Location]) -> None:
        """Some cordons were lifted, and only these are left."""

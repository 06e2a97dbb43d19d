"""What a runtime does: it starts processes somewhere, and tells how they fare."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Set
from typing import NamedTuple, Protocol

from kvferry.launcher.process_spec import ProcessSpec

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


class Process(ABC):
    def __init__(self, id: str, node: str, pid: int, devices: tuple[str, ...]) -> None:
        self.id = id
        self.node = node
        self.pid = pid
        self.devices = devices
        self.last_lines: deque[str] = deque(maxlen=_LINES_KEPT)

    @property
    @abstractmethod
    def ending(self) -> str | None:
        """How it ended, once it has."""

    @property
    @abstractmethod
    def exit_code(self) -> int | None: ...

    @abstractmethod
    async def end(self) -> None:
        """It has nothing to save, so it is simply killed."""

    def _hear(self, output: bytes) -> None:
        if line := output.decode(errors="replace").rstrip():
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
        self, unit: list[ProcessSpec], cordons: Set[Location], wait_for: Callable[[str], None]
    ) -> list[Process]:
        """Start all of a unit once there is room for it all, and meanwhile say what is lacking.

        `cordons` may change meanwhile. Raises `OSError` at a failure that may pass.
        """

    async def lift(self, cordons: Set[Location]) -> None:
        """Only these are left."""

"""A runtime starts processes, on this machine or on Ray, and reports how they end."""

from collections.abc import Callable, Set
from typing import Protocol

from kvferry.launcher.roles import ProcessSpec
from kvferry.supervisor.process import Location, Process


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
        """Any cordon but these is lifted."""

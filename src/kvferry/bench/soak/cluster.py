"""What a soak needs of the cluster that it disturbs, and when it disturbs it."""

import asyncio
import os
import signal
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from random import Random
from typing import Any, Generic, TypeVar

from kvferry.bench.processes import descendants_of
from kvferry.bench.soak import plan
from kvferry.bench.soak.client import ClusterClient, SoakClient
from kvferry.bench.soak.settings import LoadSettings
from kvferry.bench.soak.verdict import Findings

F = TypeVar("F", bound=plan.TimedFault)
Injection = Coroutine[Any, Any, None]

POLL_S = 0.2
_MIGRATIONS_PER_S = 1.0


def signal_descendant(server: int, pid: int, number: signal.Signals) -> bool:
    """Signal `pid` only if it descends from the server. Returns whether it was sent."""
    if pid in descendants_of(server):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            return True
    return False


class SoakedCluster(ABC, Generic[F]):
    warm_up_share: float
    """The share of the time that comes before the first rest."""

    def __init__(self, client: ClusterClient, filled: SoakClient, filled_gateways: int) -> None:
        """`filled` reaches the gateways whose growth is judged, which get the fillers."""
        self.client = client
        self.filled, self.filled_gateways = filled, filled_gateways
        self.found = Findings()

    async def inject(self, load: LoadSettings, part: int, until: float) -> None:
        """Time that is lost in waiting for a target is made up."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as under_way:
            for fault in self._faults(load, part):
                due += fault.gap_s
                if (at := max(due, time.monotonic() + plan.LEAST_GAP_S)) > until:
                    return
                await asyncio.sleep(at - time.monotonic())
                await self.note_deaths()
                if injection := await self._await_target(fault, until):
                    under_way.create_task(injection)

    async def migrate(self, random: Random, until: float) -> None:
        async with asyncio.TaskGroup() as under_way:
            while time.monotonic() + (gap_s := random.expovariate(_MIGRATIONS_PER_S)) < until:
                await asyncio.sleep(gap_s)
                under_way.create_task(self._migrate_one(random.random(), random.uniform(-1, 1)))

    @abstractmethod
    async def note_deaths(self) -> None:
        """Requests survive a process that crashes by itself, so nothing else would show it."""

    @abstractmethod
    async def begin_rest(self) -> None: ...

    @abstractmethod
    async def unhealed(self) -> list[str]: ...

    @abstractmethod
    def judged(self, status: dict[str, Any]) -> dict[int, str]:
        """At rest: the names of the processes whose growth is judged, by their pids."""

    @abstractmethod
    def pids(self) -> set[int]:
        """The processes that should all be members."""

    @abstractmethod
    async def metrics(self) -> Counter[tuple[str, ...]]: ...

    @abstractmethod
    def thaw_all(self) -> None: ...

    @abstractmethod
    async def shut_down(self) -> int:
        """Send SIGTERM, and return the exit code."""

    @abstractmethod
    def _faults(self, load: LoadSettings, part: int) -> Iterator[F]: ...

    @abstractmethod
    async def _await_target(self, fault: F, until: float) -> Injection | None: ...

    async def _migrate_one(self, which: float, where: float) -> None:
        """Below 0, `where` leaves it to the scheduler. A refusal is fair: blocks may run out."""
        live = (await self.client.get("requests"))["requests"]
        if not (request := plan.picked([r for r in live if r["state"] == "running"], which)):
            return
        others = sorted({r["instance"] for r in live} - {None, request["instance"]})
        body = {"to": plan.picked(others, where)} if where >= 0 else {}
        moved = await self.client.post(f"requests/{request['id']}/migrate", body, may_refuse=True)
        self.found.migrations_asked["done" if moved else "refused"] += 1

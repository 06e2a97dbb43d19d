"""Hosts `Residents` on an event loop that never waits for the engine.

So heartbeats, `Stop` and reads of blocks are all answered while the engine is mid-step.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

from kvferry.instance.settings import Launch
from kvferry.leases.actions import AbortFetch
from kvferry.leases.residents import Residents
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import EngineError
from kvferry.protocol.keys import Key
from kvferry.protocol.messages import SCHEDULER, VERSION, Drain, Hello, InstanceInfo
from kvferry.protocol.roles import Action, Send
from kvferry.protocol.streams import Blocks
from kvferry.transfer.tcp import Lend, TcpBackend

log = logging.getLogger(__name__)


class Instance(ABC):
    def __init__(self, launch: Launch, fingerprint: str, residents: Residents, lend: Lend) -> None:
        self._launch = launch
        self._block_bytes = residents.capacity.block_bytes
        self._backend = TcpBackend(lend, launch.transfer.transfer_timeout_s)
        info = InstanceInfo(residents.capacity, self._backend.address)
        hello = Hello(VERSION, fingerprint, launch.id, info)
        self._board = Switchboard(hello, residents, self._on_action, launch.links)
        self._tasks = asyncio.TaskGroup()
        self._aborts: dict[int, asyncio.Event] = {}
        self._broken: set[int] = set()

    async def serve(self) -> None:
        """Runs until something fails. An instance doesn't recover; it is replaced."""
        async with self._tasks, await self._board.listen(self._launch.socket_path):
            self._tasks.create_task(self._backend.serve())
            self._tasks.create_task(self._watch_engine())
            await self._board.keep_time()

    def ask_to_drain(self) -> None:
        self._board.perform([Send(SCHEDULER, Drain())])

    @abstractmethod
    def _perform(self, action: Action) -> None: ...

    @abstractmethod
    async def _watch_engine(self) -> None:
        """Raise when the engine is gone or stuck."""

    def _on_action(self, action: Action) -> None:
        if isinstance(action, AbortFetch):
            self._aborts.setdefault(action.attempt, asyncio.Event()).set()
        else:
            self._perform(action)

    async def _copy(self, attempt: int, work: Coroutine[Any, Any, None]) -> bool:
        """Run a fetch's work unless it is aborted. Returns whether it failed."""
        copy = asyncio.create_task(work)
        abort = asyncio.create_task(self._aborts.setdefault(attempt, asyncio.Event()).wait())
        await asyncio.wait([copy, abort], return_when=asyncio.FIRST_COMPLETED)
        copy.cancel()
        abort.cancel()
        await asyncio.wait([copy])  # Only now can it write no more.
        del self._aborts[attempt]
        broke = attempt in self._broken
        self._broken.discard(attempt)
        return copy.cancelled() or copy.result() or broke

    async def _read(self, attempt: int, source: str, keys: list[Key]) -> Blocks:
        """What `source` lends. If the copy breaks, this just ends, and the fetch has failed."""
        try:
            async with aclosing(self._backend.fetch(source, keys, self._block_bytes)) as blocks:
                async for data in blocks:
                    yield data
        except OSError as error:
            log.warning("A copy from %s broke: %r", source, error)
            self._broken.add(attempt)

    def _stuck(self) -> EngineError:
        limit_s = self._launch.instance.step_timeout_s
        return EngineError(f"The engine finished no step in {limit_s:g} s (--step-timeout-s).")

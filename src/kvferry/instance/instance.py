"""Hosts `Residents`: steps go to the engine's thread, and everything else stays on the event loop.

So heartbeats, `Stop` and reads of blocks are all answered while the engine is mid-step.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kvferry.instance.settings import Launch
from kvferry.leases.actions import AbortFetch, Fetch, Step
from kvferry.leases.residents import Residents
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.engine import Engine
from kvferry.protocol.keys import Key
from kvferry.protocol.messages import SCHEDULER, VERSION, Drain, Hello, InstanceInfo
from kvferry.protocol.roles import Action, Send
from kvferry.transfer.tcp import TcpBackend

log = logging.getLogger(__name__)


class Instance:
    def __init__(self, launch: Launch, engine: Engine, fingerprint: str) -> None:
        self._launch = launch
        self._engine = engine
        self._residents = Residents(engine.capacity)
        self._backend = TcpBackend(engine.memory, self._lend, launch.transfer.transfer_timeout_s)
        info = InstanceInfo(engine.capacity, self._backend.address)
        hello = Hello(VERSION, fingerprint, launch.id, info)
        self._board = Switchboard(hello, self._residents, self._on_action, launch.links)
        self._engine_thread = ThreadPoolExecutor(1, "engine")
        self._tasks = asyncio.TaskGroup()
        self._aborts: dict[int, asyncio.Event] = {}

    async def serve(self) -> None:
        """Runs until something fails. An instance doesn't recover; it is replaced."""
        async with self._tasks, await self._board.listen(self._launch.socket_path):
            self._tasks.create_task(self._backend.serve())
            await self._board.keep_time()

    def ask_to_drain(self) -> None:
        self._board.perform([Send(SCHEDULER, Drain())])

    def _on_action(self, action: Action) -> None:
        match action:
            case Step():
                self._tasks.create_task(self._step(action))
            case Fetch(attempt):
                self._aborts[attempt] = asyncio.Event()
                self._tasks.create_task(self._fetch(action))
            case AbortFetch(attempt):
                self._aborts[attempt].set()

    async def _step(self, step: Step) -> None:
        limit_s = self._launch.instance.step_timeout_s
        work = asyncio.wrap_future(self._engine_thread.submit(self._engine.step, step.batch))
        await asyncio.wait([work], timeout=limit_s)
        if not work.done():
            raise TimeoutError(f"The engine finished no step in {limit_s:g} s (--step-timeout-s).")
        self._board.perform(self._residents.stepped(work.result(), time.monotonic()))

    async def _fetch(self, fetch: Fetch) -> None:
        arrived: list[int] = []
        copy = asyncio.create_task(self._copy(fetch, arrived))
        abort = asyncio.create_task(self._aborts[fetch.attempt].wait())
        await asyncio.wait([copy, abort], return_when=asyncio.FIRST_COMPLETED)
        copy.cancel()
        abort.cancel()
        await asyncio.wait([copy])  # Only now can it write no more.
        del self._aborts[fetch.attempt]
        failed = copy.cancelled() or not copy.result()
        now = time.monotonic()
        self._board.perform(self._residents.fetched(fetch.attempt, len(arrived), failed, now))

    async def _copy(self, fetch: Fetch, arrived: list[int]) -> bool:
        try:
            async for block in self._backend.fetch(fetch.source, fetch.keys, fetch.blocks):
                arrived.append(block)
        except OSError as error:
            log.warning(
                "A copy from %s broke after %d blocks: %r", fetch.source, len(arrived), error
            )
            return False
        await asyncio.sleep(self._engine.transfer_delay_s(len(arrived)))
        return True

    @contextmanager
    def _lend(self, keys: list[Key]) -> Iterator[list[int]]:
        blocks = self._residents.pool.pin_prefix(keys)
        try:
            yield blocks
        finally:
            self._residents.pool.unpin(blocks)

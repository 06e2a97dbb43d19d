"""An instance whose engine takes the steps that it is given, on a thread of its own."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from typing import NoReturn, TypeVar

from kvferry.engines.sim.engine import SimEngine
from kvferry.engines.step_engine import BlockMemory, Engine, Swap
from kvferry.instance.actions import STORE, BackgroundSwaps, Compile, Fetch, LoadLora, Step, Swaps
from kvferry.instance.config import InstanceConfig
from kvferry.instance.host import InstanceHost
from kvferry.instance.step_core import StepCore
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import StrandedError, UsageError
from kvferry.protocol.events import Report, StepTaken
from kvferry.protocol.types import LoraAdapter
from kvferry.rpc.port import Port

log = logging.getLogger(__name__)

T = TypeVar("T")

_SWAP_PIECE_BYTES = 32 << 20
"""A swap that a step needs waits for at most one such piece of those in the background."""
_COMPILES_AT_ONCE = 4
"""Several, so that a small grammar can pass a large one. Few, as each takes a core."""


class StepHost(InstanceHost):
    def __init__(
        self, config: InstanceConfig, engine: Engine, report: Report, port: Port | None = None
    ) -> None:
        self._engine = engine
        self._core = StepCore(engine.capacity)
        self._step: Step | None = None
        self._has_work = asyncio.Event()
        # Not the engine's thread, or a read of a block could come to wait for a stuck step.
        self._swapper = ThreadPoolExecutor(1, "swapper")
        self._last_swaps: asyncio.Task[None] | None = None
        self._last_background: asyncio.Task[None] | None = None
        self._compiler = ThreadPoolExecutor(_COMPILES_AT_ONCE, "compiler")
        self._compile_turns = asyncio.Semaphore(_COMPILES_AT_ONCE)
        self._adapter_loader = ThreadPoolExecutor(1, "adapter loader")
        super().__init__(config, self._core, report, port)

    def _perform(self, action: Action) -> None:
        match action:
            case Step():
                self._step = action
                self._has_work.set()
            case Swaps(swaps):
                copies = self._swapper.submit(self._engine.swap, swaps)
                self._last_swaps = self._tasks.create_task(self._in_time(copies))
            case BackgroundSwaps(swaps):
                work = self._swap_in_background(swaps, self._last_background)
                self._last_background = self._tasks.create_task(work)
            case Compile():
                self._tasks.create_task(self._compile(action))
            case LoadLora(adapter):
                self._tasks.create_task(self._load_adapter(adapter))
            case Fetch():
                self._tasks.create_task(self._fetch(action))

    async def _watch_engine(self) -> None:
        try:
            await self._take_steps()
        except StrandedError as error:
            log.warning("It can't step, and serves its blocks until it is replaced: %s", error)
            self.peers_lost_reason = str(error)
            self.peers_lost.set()

    async def _take_steps(self) -> NoReturn:
        """With nothing of its own to compute, a rank steps along for the others."""
        thread, lockstep = ThreadPoolExecutor(1, "engine"), self._engine.lockstep
        if lockstep:
            loop = asyncio.get_running_loop()
            lockstep.on_call = partial(loop.call_soon_threadsafe, self._has_work.set)
        while True:
            while not (self._step or (lockstep and lockstep.is_behind)):
                await self._has_work.wait()
                self._has_work.clear()
            batch, self._step = self._step.batch if self._step else [], None
            await _until_done(self._last_swaps)
            began = time.monotonic()
            outputs = await self._in_time(thread.submit(self._engine.step, batch))
            if batch:
                tokens, now = sum(chunk.end - chunk.start for chunk in batch), time.monotonic()
                self._core.meter.note_step(batch, now - began)
                self.transport.perform(self._core.stepped(outputs, now))
                self._report(StepTaken(self._config.rpc.id, now - began, len(batch), tokens))

    async def _in_time(self, work: Future[T]) -> T:
        waiter = asyncio.wrap_future(work)
        await asyncio.wait([waiter], timeout=self._config.instance.step_timeout_s)
        if waiter.done():
            return waiter.result()
        waiter.cancel()
        if (lockstep := self._engine.lockstep) and lockstep.is_waiting:
            raise StrandedError("another rank didn't finish its step (--step-timeout-s)")
        raise self._stuck()

    async def _swapped(self) -> None:
        """Wait for the copies that have been asked for so far."""
        await _until_done(self._last_swaps, self._last_background)

    async def _swap_in_background(
        self, swaps: list[Swap], earlier: asyncio.Task[None] | None
    ) -> None:
        await _until_done(earlier)
        size = max(1, _SWAP_PIECE_BYTES // self.capacity.block_bytes)
        for start in range(0, len(swaps), size):
            piece = swaps[start : start + size]
            await self._in_time(self._swapper.submit(self._engine.swap, piece))
        self.transport.perform(self._core.swapped(time.monotonic()))

    async def _compile(self, ask: Compile) -> None:
        assert self._engine.compile_grammar
        async with self._compile_turns:
            if self._core.awaits_grammar(ask.attempt):
                work = self._compiler.submit(self._engine.compile_grammar, ask.grammar, ask.output)
                grammar_state = await asyncio.wrap_future(work)
                self.transport.perform(
                    self._core.compiled(ask.attempt, grammar_state, time.monotonic())
                )

    async def _load_adapter(self, adapter: LoraAdapter) -> None:
        work = self._adapter_loader.submit(self._engine.load_adapter, adapter)
        try:
            weights = await asyncio.wrap_future(work)
        except Exception as error:  # A device that is full, say. That fails only its requests.
            is_known = isinstance(error, UsageError)
            why = str(error) if is_known else f"Can't load the adapter {adapter.name}: {error}"
            log.warning("%s", why, exc_info=not is_known)
            actions = self._core.adapter_failed(adapter.digest, why, time.monotonic())
        else:
            actions = self._core.adapter_loaded(adapter.digest, weights, time.monotonic())
        self.transport.perform(actions)

    async def _fetch(self, fetch: Fetch) -> None:
        count = 0

        async def write() -> None:
            nonlocal count
            await self._swapped()
            memory, into = self._engine.memory, None
            if fetch.source == STORE:
                found, load = await self._find(fetch.attempt, fetch.hashes)
                blocks = load(fetch.hashes[:found])
            else:
                into = list(map(memory.view, fetch.blocks)) if self._is_direct(memory) else None
                blocks = self._read(fetch.attempt, fetch.source, fetch.hashes, into)
            async with aclosing(blocks):
                async for data in blocks:
                    if not into:
                        memory.write(fetch.blocks[count], data)
                    count += 1
            if isinstance(self._engine, SimEngine):  # Its tiny blocks stand for large ones.
                await asyncio.sleep(self._engine.profile.transfer_s(count))

        failed = await self._copy(fetch.attempt, write())
        self.transport.perform(self._core.fetched(fetch.attempt, count, failed, time.monotonic()))

    def _is_direct(self, memory: BlockMemory) -> bool:
        """Whether a backend can copy its blocks where they lie."""
        return memory.is_on_host or self._transfer.takes_tensors

    def _pin_bytes(self, hashes: list[BlockHash]) -> AbstractAsyncContextManager[list[memoryview]]:
        return self._pin_blocks(hashes, as_bytes=True)

    @asynccontextmanager
    async def _pin_blocks(
        self, hashes: list[BlockHash], as_bytes: bool = False
    ) -> AsyncIterator[list[memoryview]]:
        pool, memory = self._core.pool, self._engine.memory
        on_device, on_host = pool.pin_anywhere(hashes)
        try:
            await self._swapped()
            pin_blocks = memory.view if self._is_direct(memory) and not as_bytes else memory.read
            yield [*map(pin_blocks, on_device), *map(self._engine.host_memory.view, on_host)]
        finally:
            pool.unpin(on_device)
            pool.host.unpin(on_host)


async def _until_done(*tasks: asyncio.Task[None] | None) -> None:
    if pending := [task for task in tasks if task and not task.done()]:
        await asyncio.wait(pending)

"""An instance whose engine is a server of its own."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from kvferry.engines.direct_copies import CopiesDirectly
from kvferry.engines.stream_engine import (
    DIRECT_BACKEND,
    BlockSource,
    Computed,
    EngineStats,
    Job,
    JobEvent,
    JobFailed,
    JobStarted,
    Preloaded,
    Produced,
    StreamEngine,
)
from kvferry.instance.actions import STORE, Preload, SaveToStore, SealTail
from kvferry.instance.batching.job_queue import AbortJob, StartJob
from kvferry.instance.config import InstanceConfig
from kvferry.instance.host import InstanceHost
from kvferry.instance.stream_core import StreamCore
from kvferry.kv.blocks import Blocks
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.events import Report
from kvferry.protocol.types import Capacity
from kvferry.rpc.port import Port

log = logging.getLogger(__name__)

_Read = Callable[[list[BlockHash]], Blocks]
_CopyDirectly = Callable[[list[BlockHash], list[Any]], Awaitable[int]]

_PROBE_S = 0.5
_RETRY_S = 0.5


class StreamHost(InstanceHost):
    def __init__(
        self,
        config: InstanceConfig,
        engine: StreamEngine,
        capacity: Capacity,
        report: Report,
        port: Port | None = None,
    ) -> None:
        self._engine = engine
        self._core = StreamCore(capacity)
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._token_at: dict[Job, float] = {}
        self._events: list[tuple[Job, JobEvent]] = []
        self._progress_at = time.monotonic()
        self._direct: KVTransfer | None = None
        super().__init__(config, self._core, report, port)

    @asynccontextmanager
    async def _serving_blocks(self) -> AsyncIterator[str]:
        if isinstance(self._engine, CopiesDirectly):
            self._direct = await self._engine.direct_transfer(self._transfer.context)
        async with AsyncExitStack() as stack:
            transfers = filter(None, (self._transfer, self._direct))
            yield " ".join([await stack.enter_async_context(one.listen()) for one in transfers])

    @asynccontextmanager
    async def _pin_blocks(self, hashes: list[BlockHash]) -> AsyncIterator[list[memoryview]]:
        yield await self._engine.pin_blocks(hashes)

    def _on_action(self, action: Action) -> None:
        if isinstance(action, SaveToStore):
            for run in self._engine.runs_to_store(action.hashes):
                super()._on_action(SaveToStore(run))
        else:
            super()._on_action(action)

    def _perform(self, action: Action) -> None:
        match action:
            case StartJob(job):
                self._jobs[job] = self._tasks.create_task(self._generate(job))
            case AbortJob(job):
                self._jobs.pop(job).cancel()
                self._token_at.pop(job, None)
            case SealTail(job, tokens):
                self._engine.seal_tail(job, tokens)
            case Preload():
                self._tasks.create_task(self._preload(action))

    async def _watch_engine(self) -> None:
        last, limit_s = None, self._config.instance.step_timeout_s
        while True:
            stats, now = await self._probe(), time.monotonic()
            if stats:
                self.transport.perform(self._core.on_stats(stats, now))
            if not (self._jobs or self._aborts) or (stats and (stats != last or stats.is_fetching)):
                self._progress_at, last = now, stats
            elif now - self._progress_at > limit_s:
                raise self._stuck()
            for job in [job for job, at in self._token_at.items() if now - at > limit_s]:
                self._on_job_event(
                    job, JobFailed(f"Its stream stalled for {limit_s:g} s.", hopeless=False)
                )
            await asyncio.sleep(_PROBE_S)

    async def _probe(self) -> EngineStats | None:
        limit_s, began = self._config.rpc.links.heartbeat_timeout_s, time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                return await self._engine.probe()
        if self._progress_at > began:
            return None  # It is too busy to answer, but tokens still come.
        raise EngineError(f"The engine was silent for {limit_s:g} s (--heartbeat-timeout-s).")

    async def _generate(self, job: Job) -> None:
        try:
            await self._engine.generate(job, partial(self._on_job_event, job))
        except EngineError as error:
            # If the fault is the engine's, the instance ends here, and the gateway goes elsewhere.
            await self._probe()
            hopeless = isinstance(error, RefusalError)
            await asyncio.sleep(0 if hopeless else _RETRY_S)
            self._on_job_event(job, JobFailed(str(error), hopeless))

    def _on_job_event(self, job: Job, event: JobEvent) -> None:
        """A step's tokens come on many connections, and should leave in one message."""
        if not self._events:
            asyncio.get_running_loop().call_soon(self._flush_events)
        self._events.append((job, event))
        if job not in self._jobs:
            return
        if isinstance(event, JobStarted):  # Even a frozen server's kernel takes a request.
            self._token_at[job] = time.monotonic()
        elif isinstance(event, Computed) or (
            isinstance(event, Produced) and (event.tokens or event.embedding)
        ):
            self._progress_at = self._token_at[job] = time.monotonic()

    def _flush_events(self) -> None:
        events, self._events = self._events, []
        self.transport.perform(self._core.on_job_events(events, time.monotonic()))

    async def _preload(self, preload: Preload) -> None:
        attempt, result = preload.attempt, None
        source: BlockSource = _Peer(
            partial(self._read, attempt, preload.source),
            partial(self._copy_directly, attempt, preload.source),
        )
        if preload.source == STORE:
            source = _Store(partial(self._find, attempt))

        async def load() -> None:
            nonlocal result
            with suppress(EngineError):  # The next probe tells whether the engine is gone.
                result = await self._engine.preload(preload.prefix, source)

        failed = await self._copy(attempt, load()) or not result
        result, now = result or Preloaded(0, 0), time.monotonic()
        self.transport.perform(self._core.preloaded(attempt, result, failed, now))

    async def _copy_directly(
        self, attempt: int, source: str, hashes: list[BlockHash], places: list[Any]
    ) -> int:
        """If this breaks, the rest comes through host memory."""
        if not (self._direct and self._direct.is_worth_trying(source)):
            return 0
        count = 0
        try:
            with self.copy_log.copying(hashes) as arrived:
                async with aclosing(self._direct.fetch(source, hashes, places)) as copies:
                    async for _ in copies:
                        arrived()
                        count += 1
        except OSError as error:
            log.warning("A direct copy broke, and goes on through host memory: %r", error)
        if count:
            self._core.note_backend(attempt, DIRECT_BACKEND)
        return count


class _Peer:
    def __init__(self, read: _Read, copy_directly: _CopyDirectly) -> None:
        self._read = read
        self._copy_directly = copy_directly

    async def copy_directly(self, hashes: list[BlockHash], places: list[Any]) -> int:
        return await self._copy_directly(hashes, places)

    async def count(self, hashes: list[BlockHash]) -> int:
        """A peer can only be read from. It mostly has all, and otherwise evicts from the end."""
        low, high, tried = 0, len(hashes), len(hashes)
        while low < high:
            if [block async for block in self._read([hashes[tried - 1]])]:
                low = tried
            else:
                high = tried - 1
            tried = (low + high + 1) // 2
        return low

    def read(self, hashes: list[BlockHash]) -> Blocks:
        return self._read(hashes)


class _Store:
    def __init__(self, find: Callable[[list[BlockHash]], Awaitable[tuple[int, _Read]]]) -> None:
        self._find = find

    async def copy_directly(self, hashes: list[BlockHash], places: list[Any]) -> int:
        return 0

    async def count(self, hashes: list[BlockHash]) -> int:
        return (await self._find(hashes))[0]

    async def read(self, hashes: list[BlockHash]) -> Blocks:
        count, load = await self._find(hashes)
        async with aclosing(load(hashes[:count])) as blocks:
            async for block in blocks:
                yield block

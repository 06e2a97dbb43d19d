"""An instance whose engine is a server of its own."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from kvferry.engines.stream_engine import (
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
from kvferry.instance.actions import STORE, Preload
from kvferry.instance.batching.job_queue import AbortJob, StartJob
from kvferry.instance.config import InstanceConfig
from kvferry.instance.host import InstanceHost
from kvferry.instance.stream_core import StreamCore
from kvferry.kv.blocks import Blocks
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.events import Report
from kvferry.protocol.types import Capacity

_PROBE_S = 0.5
_RETRY_S = 0.5


class StreamHost(InstanceHost):
    def __init__(
        self, config: InstanceConfig, engine: StreamEngine, capacity: Capacity, report: Report
    ) -> None:
        self._engine = engine
        self._core = StreamCore(capacity)
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._token_at: dict[Job, float] = {}
        self._events: list[tuple[Job, JobEvent]] = []
        self._progress_at = time.monotonic()
        super().__init__(config, self._core, report)

    @asynccontextmanager
    async def _pin_blocks(self, hashes: list[BlockHash]) -> AsyncIterator[list[memoryview]]:
        yield await self._engine.pin_blocks(hashes)

    def _perform(self, action: Action) -> None:
        match action:
            case StartJob(job):
                self._jobs[job] = self._tasks.create_task(self._generate(job))
            case AbortJob(job):
                self._jobs.pop(job).cancel()
                self._token_at.pop(job, None)
            case Preload():
                self._tasks.create_task(self._preload(action))

    async def _watch_engine(self) -> None:
        last, limit_s = None, self._config.instance.step_timeout_s
        while True:
            stats, now = await self._probe(), time.monotonic()
            if stats:
                self.transport.perform(self._core.on_stats(stats, now))
            if not (self._jobs or self._aborts) or (stats and stats != last):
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
        elif isinstance(event, Computed) or (isinstance(event, Produced) and event.tokens):
            self._progress_at = self._token_at[job] = time.monotonic()

    def _flush_events(self) -> None:
        events, self._events = self._events, []
        self.transport.perform(self._core.on_job_events(events, time.monotonic()))

    async def _preload(self, preload: Preload) -> None:
        result = None

        async def load() -> None:
            nonlocal result
            tokens = preload.tokens
            read: Callable[[list[BlockHash]], Blocks] = partial(
                self._read, preload.attempt, preload.source
            )
            if preload.source == STORE:
                # A preload costs the engine a step, so it is only for what is known to be there.
                count, read = await self._find(preload.attempt, preload.hashes)
                if not count:
                    result = Preloaded(0, 0)
                    return
                lacking = (len(preload.hashes) - count) * self.capacity.block_size
                tokens = tokens[: len(tokens) - lacking]
            with suppress(EngineError):  # The next probe tells whether the engine is gone.
                result = await self._engine.preload(preload.root, tokens, read)

        failed = await self._copy(preload.attempt, load()) or not result
        result, now = result or Preloaded(0, 0), time.monotonic()
        self.transport.perform(self._core.preloaded(preload.attempt, result, failed, now))

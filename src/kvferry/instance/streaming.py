"""An instance whose engine is a server of its own."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from kvferry.batcher.relay import Abort, Begin
from kvferry.instance.instance import Instance
from kvferry.instance.settings import Post
from kvferry.leases.actions import STORE, Preload
from kvferry.leases.relayed import Relayed
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.keys import Key
from kvferry.protocol.roles import Action
from kvferry.protocol.streams import (
    Began,
    Blocks,
    Broke,
    Computed,
    Gauge,
    Job,
    News,
    Preloaded,
    Produced,
    StreamEngine,
)
from kvferry.protocol.terms import Capacity

_PROBE_S = 0.5
_RETRY_S = 0.5


class StreamingInstance(Instance):
    def __init__(self, post: Post, engine: StreamEngine, capacity: Capacity) -> None:
        self._engine = engine
        self._residents = Relayed(capacity)
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._token_at: dict[Job, float] = {}
        self._news: list[tuple[Job, News]] = []
        self._progress_at = time.monotonic()
        super().__init__(post, self._residents)

    @asynccontextmanager
    async def _lend(self, keys: list[Key]) -> AsyncIterator[list[memoryview]]:
        yield await self._engine.lend(keys)

    def _perform(self, action: Action) -> None:
        match action:
            case Begin(job):
                self._jobs[job] = self._tasks.create_task(self._generate(job))
            case Abort(job):
                self._jobs.pop(job).cancel()
                self._token_at.pop(job, None)
            case Preload():
                self._tasks.create_task(self._preload(action))

    async def _watch_engine(self) -> None:
        last, limit_s = None, self._post.instance.step_timeout_s
        while True:
            gauge, now = await self._probe(), time.monotonic()
            if gauge:
                self.board.perform(self._residents.gauged(gauge, now))
            if not (self._jobs or self._aborts) or (gauge and gauge != last):
                self._progress_at, last = now, gauge
            elif now - self._progress_at > limit_s:
                raise self._stuck()
            for job in [job for job, at in self._token_at.items() if now - at > limit_s]:
                self._hear(job, Broke(f"Its stream stalled for {limit_s:g} s.", hopeless=False))
            await asyncio.sleep(_PROBE_S)

    async def _probe(self) -> Gauge | None:
        limit_s, began = self._post.links.heartbeat_timeout_s, time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                return await self._engine.probe()
        if self._progress_at > began:
            return None  # It is too busy to answer, but tokens still come.
        raise EngineError(f"The engine was silent for {limit_s:g} s (--heartbeat-timeout-s).")

    async def _generate(self, job: Job) -> None:
        try:
            await self._engine.generate(job, partial(self._hear, job))
        except EngineError as error:
            # If the fault is the engine's, the instance ends here, and the gateway goes elsewhere.
            await self._probe()
            hopeless = isinstance(error, RefusalError)
            await asyncio.sleep(0 if hopeless else _RETRY_S)
            self._hear(job, Broke(str(error), hopeless))

    def _hear(self, job: Job, news: News) -> None:
        """A step's tokens come on many connections, and should leave in one message."""
        if not self._news:
            asyncio.get_running_loop().call_soon(self._pass_on)
        self._news.append((job, news))
        if job not in self._jobs:
            return
        if isinstance(news, Began):  # Even a frozen server's kernel takes a request.
            self._token_at[job] = time.monotonic()
        elif isinstance(news, Computed) or (isinstance(news, Produced) and news.tokens):
            self._progress_at = self._token_at[job] = time.monotonic()

    def _pass_on(self) -> None:
        news, self._news = self._news, []
        self.board.perform(self._residents.heard(news, time.monotonic()))

    async def _preload(self, preload: Preload) -> None:
        result = None

        async def load() -> None:
            nonlocal result
            tokens = preload.tokens
            read: Callable[[list[Key]], Blocks] = partial(
                self._read, preload.attempt, preload.source
            )
            if preload.source == STORE:
                # A preload costs the engine a step, so it is only for what is known to be there.
                count, read = await self._find(preload.attempt, preload.keys)
                if not count:
                    result = Preloaded(0, 0)
                    return
                lacking = (len(preload.keys) - count) * self.capacity.block_size
                tokens = tokens[: len(tokens) - lacking]
            with suppress(EngineError):  # The next probe tells whether the engine is gone.
                result = await self._engine.preload(preload.root, tokens, read)

        failed = await self._copy(preload.attempt, load()) or not result
        result, now = result or Preloaded(0, 0), time.monotonic()
        self.board.perform(self._residents.preloaded(preload.attempt, result, failed, now))

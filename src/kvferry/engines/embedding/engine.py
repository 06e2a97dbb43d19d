"""Batches the waiting jobs by length, and embeds each batch on a thread."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from kvferry.engines.stream_engine import (
    EngineStats,
    Job,
    JobStarted,
    OnJobEvent,
    Produced,
    WithoutKv,
)
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.types import Ability, Capacity

Vectors = NDArray[numpy.float32]
Embed = Callable[[list[list[int]]], Vectors]
"""Gives a row for each list of tokens."""

_BLOCK_SIZE = 16
_BATCHES_HELD = 4
"""Enough to choose similar lengths from. The rest wait in the scheduler's queue, which is fair."""
_MOST_PADDING = 0.2
_FREE_PADDING_TOKENS = 64
"""So little padding costs less than another batch."""


class _Waiter(NamedTuple):
    on_event: OnJobEvent
    vector: asyncio.Future[Vectors]


class EmbeddingEngine(WithoutKv):
    def __init__(
        self, embed: Embed, max_model_len: int, max_sequences: int, max_batch_tokens: int
    ) -> None:
        self._embed = embed
        # It has no blocks. They only limit how many tokens the instance admits.
        blocks = blocks_for(max(_BATCHES_HELD * max_batch_tokens, 2 * max_model_len), _BLOCK_SIZE)
        abilities = frozenset[Ability]({"token_ids", "cache_salt"})
        self._capacity = Capacity(
            blocks, _BLOCK_SIZE, 0, max_sequences, max_batch_tokens, abilities=abilities
        )
        self._waiting: dict[Job, _Waiter] = {}
        self._has_work = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None
        self._steps = 0

    async def open(self, folder: str) -> Capacity:
        self._worker = asyncio.create_task(self._work())
        return self._capacity

    async def close(self) -> None:
        if self._worker:
            self._worker.cancel()

    async def probe(self) -> EngineStats:
        if self._worker and self._worker.done():
            cause = self._worker.exception()
            raise EngineError(f"A batch of embeddings failed: {cause!r}") from cause
        return EngineStats(steps=self._steps)

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
        assert self._worker
        self._waiting[job] = waiter = _Waiter(on_event, asyncio.Future())
        self._has_work.set()
        ends: list[asyncio.Future[Any]] = [waiter.vector, self._worker]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting.pop(job, None)
        await self.probe()
        if not numpy.isfinite(vector := waiter.vector.result()).all():
            raise RefusalError("The embedding isn't finite. Serve the model with --dtype float32.")
        on_event(Produced([], "stop", embedding=vector.astype("<f4").tobytes()))

    async def _work(self) -> None:
        """If a batch fails, the instance ends, and its requests go elsewhere."""
        while True:
            while not self._waiting:
                self._has_work.clear()
                await self._has_work.wait()
            jobs = next_batch(self._waiting, self._capacity.max_step_tokens)
            waiters = [self._waiting.pop(job) for job in jobs]
            for waiter in waiters:
                waiter.on_event(JobStarted())
            vectors = await asyncio.to_thread(self._embed, [job.tokens for job in jobs])
            self._steps += 1
            for waiter, vector in zip(waiters, vectors, strict=True):
                waiter.vector.set_result(vector)


def next_batch(waiting: Collection[Job], most_tokens: int) -> list[Job]:
    """The oldest job, so that none starves, and those nearest to it in length. Padding counts."""
    oldest, *others = waiting
    batch, longest, tokens = [oldest], len(oldest.tokens), len(oldest.tokens)
    for job in sorted(others, key=lambda job: abs(len(job.tokens) - len(oldest.tokens))):
        length = len(job.tokens)
        padded = (len(batch) + 1) * max(longest, length)
        padding = padded - tokens - length
        if padded <= most_tokens and padding <= max(_MOST_PADDING * padded, _FREE_PADDING_TOKENS):
            batch.append(job)
            longest, tokens = max(longest, length), tokens + length
    return batch

"""An instance's client of the store: it finds and loads blocks, and writes in the background."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from typing import NoReturn, TypeVar

from kvferry.kv.blocks import Blocks, PinBlocks
from kvferry.kv.store import values
from kvferry.kv.store.backend import StoreError, Value
from kvferry.kv.store.session import StoreSession
from kvferry.kv.store.settings import StoreSettings
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.events import Report, StoreOperation, StoreUsed, StoreWriteDropped

T = TypeVar("T")

_LONGEST_LOAD_S = 30.0
_BATCH_BYTES = 8 << 20
_MOST_NAMES = 256
_LINGER_S = 0.05
"""Writes gather for this long, and an engine with its own loop gets to list its newest block."""


def load_limit_s(compute_s: float | None, timeout_s: float) -> float:
    """How long a look-up and its load may take: about as long as recomputing would."""
    return min(max(timeout_s, compute_s or _LONGEST_LOAD_S / 2), _LONGEST_LOAD_S)


class StoreClient:
    """It never raises a store's failure: a failed look-up or load is a cache miss."""

    def __init__(
        self,
        settings: StoreSettings,
        instance: str,
        block_bytes: int,
        pin_blocks: PinBlocks,
        report: Report,
    ) -> None:
        self.session = StoreSession(settings)
        self._timeout_s = settings.kv_store_timeout_s
        self._instance = instance
        self._block_bytes = block_bytes
        self._batch = max(1, min(_MOST_NAMES, _BATCH_BYTES // max(1, block_bytes)))
        self._pin_blocks = pin_blocks
        self._report = report
        # It holds only hashes, so a block that is evicted before its turn is not written.
        self._writes = asyncio.Queue[list[BlockHash]](settings.kv_store_queue)

    def deadline(self, compute_s: float | None) -> float:
        return asyncio.get_running_loop().time() + load_limit_s(compute_s, self._timeout_s)

    async def find(self, hashes: list[BlockHash], deadline: float) -> int:
        """Returns the length of the prefix of `hashes` that the store has."""
        with suppress(StoreError), self._timed("query", len(hashes)):
            return len(list(takewhile(bool, await _wait_until(deadline, self._touch(hashes)))))
        return 0

    async def load(self, hashes: list[BlockHash], deadline: float) -> Blocks:
        """Yields the blocks, up to the first that is missing, corrupt or late."""
        for first in range(0, len(hashes), self._batch):
            blocks = []
            with suppress(StoreError):
                blocks = await self._read(hashes[first:], deadline)
            for block in blocks:
                yield block
            if len(blocks) < self._batch:
                return

    def keep(self, hashes: list[BlockHash]) -> None:
        try:
            self._writes.put_nowait(hashes)
        except asyncio.QueueFull:
            self._report(StoreWriteDropped(self._instance, len(hashes)))

    async def flush(self) -> None:
        await self._writes.join()

    async def write_behind(self) -> NoReturn:
        while True:
            runs = [await self._writes.get()]
            await asyncio.sleep(_LINGER_S)
            runs += [self._writes.get_nowait() for _ in range(self._writes.qsize())]
            with suppress(StoreError):
                await self._write(runs)
            for _ in runs:
                self._writes.task_done()

    async def _read(self, rest: list[BlockHash], deadline: float) -> list[memoryview]:
        """Reads the first batch of `rest`."""
        names = self._names(hashes := rest[: self._batch])
        with self._timed("load", len(hashes)):
            found = await _wait_until(deadline, self.session.call(lambda store: store.get(names)))
        began = time.monotonic()
        blocks = await asyncio.to_thread(self._unseal, hashes, found)
        is_corrupt = len(blocks) < len(found) and found[len(blocks)] is not None
        self._note("reshape", began, len(hashes), failed=is_corrupt)
        if is_corrupt:  # Those after it may be too. They are all about to be computed, and written.
            suspects = self._names(rest[len(blocks) :])
            with suppress(StoreError):
                await _wait_until(deadline, self.session.call(lambda store: store.delete(suspects)))
        return blocks

    async def _write(self, runs: list[list[BlockHash]]) -> None:
        # Longest first, so that the whole of a sequence sets the order, and not its newest block.
        hashes = list(dict.fromkeys(chain(*sorted(runs, key=len, reverse=True))))
        with self._noting_failure("update", 0):  # Its success is no update yet.
            found = await self._touch(hashes)
        lacking = {hash for hash, is_stored in zip(hashes, found, strict=True) if not is_stored}
        if not lacking:
            return
        batch: dict[BlockHash, bytearray] = {}
        for run in runs:
            run = [block_hash for block_hash in run if block_hash in lacking]
            lacking.difference_update(run)
            while copies := run and await self._unload(run[: self._batch - len(batch)]):
                batch |= copies
                del run[: len(copies)]
                if len(batch) == self._batch:
                    await self._put(batch)
                    batch = {}
        if batch:
            await self._put(batch)
        await self._touch(hashes)  # A block is of no use without those before it, so it goes first.

    async def _unload(self, hashes: list[BlockHash]) -> dict[BlockHash, bytearray]:
        began = time.monotonic()
        async with self._pin_blocks(hashes) as blocks:
            copies = await asyncio.to_thread(lambda: list(map(values.copy_out, hashes, blocks)))
        self._note("unload", began, len(copies))
        return dict(zip(hashes, copies, strict=False))

    async def _put(self, batch: dict[BlockHash, bytearray]) -> None:
        with self._timed("reshape", len(batch)):
            await asyncio.to_thread(lambda: list(map(values.seal, batch, batch.values())))
        named = dict(zip(self._names(list(batch)), batch.values(), strict=True))
        with self._timed("update", len(batch)):
            await self.session.call(lambda store: store.put(named))

    async def _touch(self, hashes: list[BlockHash]) -> list[bool]:
        found: list[bool] = []
        for first in reversed(range(0, len(hashes), _MOST_NAMES)):
            names = self._names(hashes[first : first + _MOST_NAMES])
            found[:0] = await self.session.call(lambda store: store.touch(names))  # noqa: B023
        return found

    def _unseal(self, hashes: list[BlockHash], found: list[Value | None]) -> list[memoryview]:
        pairs = zip(hashes, found, strict=True)
        blocks = (values.unseal(hash, value or b"", self._block_bytes) for hash, value in pairs)
        return [block for block in takewhile(bool, blocks) if block]

    def _names(self, hashes: list[BlockHash]) -> list[str]:
        return [values.name_of(block_hash, self._block_bytes) for block_hash in hashes]

    @contextmanager
    def _timed(self, operation: StoreOperation, blocks: int) -> Iterator[None]:
        began = time.monotonic()
        with self._noting_failure(operation, blocks):
            yield
        self._note(operation, began, blocks)

    @contextmanager
    def _noting_failure(self, operation: StoreOperation, blocks: int) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except StoreError:
            self._note(operation, began, blocks, failed=True)
            raise

    def _note(
        self, operation: StoreOperation, began: float, blocks: int, *, failed: bool = False
    ) -> None:
        self._report(StoreUsed(self._instance, operation, time.monotonic() - began, blocks, failed))


async def _wait_until(deadline: float, work: Awaitable[T]) -> T:
    """Waits until `deadline`. The work goes on, so a store that hangs is still detected."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        async with asyncio.timeout_at(deadline):
            return await asyncio.shield(task)
    except TimeoutError:
        raise StoreError("it is too slow") from None

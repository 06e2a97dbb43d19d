"""An instance's block traffic: which backend serves a pair, and the batches of a copy."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from itertools import islice

import numpy as np

from kvferry.kv.blocks import Blocks
from kvferry.kv.transfer.backend import Backend, TransferContext
from kvferry.kv.transfer.registry import backend_names, make_backend
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_SHUNNED_S = 60.0
_UNQUEUED_BLOCKS = 4
"""A request is paused while its tail is copied, so that waits for no other copy."""


class KVTransfer:
    def __init__(self, context: TransferContext) -> None:
        self._block_bytes = context.block_bytes
        self._backends = _working_backends(context)
        self._failed_at: dict[tuple[str, str], float] = {}
        self._turns = asyncio.Semaphore(context.settings.max_migration_concurrency)
        self.takes_tensors = any(backend.takes_tensors for backend in self._backends.values())

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        """Gives the source that peers fetch from: an address for each backend."""
        async with AsyncExitStack() as stack:
            yield " ".join(
                [
                    f"{name}={await stack.enter_async_context(backend.listen())}"
                    for name, backend in self._backends.items()
                ]
            )

    def backend_for(self, source: str) -> str | None:
        """The fastest that reaches it, of those that haven't lately failed to."""
        addresses, since = _addresses(source), time.monotonic() - _SHUNNED_S
        self._failed_at = {pair: at for pair, at in self._failed_at.items() if at > since}
        shared = ((name, b) for name, b in self._backends.items() if name in addresses)
        able = (name for name, backend in shared if backend.reaches(addresses[name]))
        return min(able, key=lambda name: self._failed_at.get((source, name), since), default=None)

    async def fetch(
        self, source: str, hashes: list[BlockHash], into: list[memoryview] | None = None
    ) -> Blocks:
        """The prefix of `hashes` that `source` holds: in `into`, or else in buffers of their own.

        Raises `OSError` if the source breaks or stalls. Once this is closed, nothing is written.
        """
        if not (name := self.backend_for(source)):
            raise ConnectionError(f"{', '.join(self._backends)} can't reach another machine")
        backend, address = self._backends[name], _addresses(source)[name]
        size = backend.batch_blocks

        def begin(start: int) -> tuple[asyncio.Task[int], list[memoryview]]:
            some = hashes[start : start + size]
            room = into[start : start + size] if into else self._buffers(len(some))
            return asyncio.create_task(backend.read(address, some, room)), room

        async with self._turns if len(hashes) > _UNQUEUED_BLOCKS else nullcontext():
            batches = map(begin, range(0, len(hashes), size))
            under_way = deque(islice(batches, backend.window))
            try:
                while under_way:
                    reading, room = under_way[0]
                    count = await reading
                    under_way.popleft()
                    under_way.extend(islice(batches, int(count == len(room))))
                    for block in room[:count]:
                        yield block
                    if count < len(room):
                        return
            except OSError:
                self._failed_at[source, name] = time.monotonic()
                raise
            finally:
                for reading, _ in under_way:
                    reading.cancel()
                await asyncio.gather(*(task for task, _ in under_way), return_exceptions=True)

    def _buffers(self, count: int) -> list[memoryview]:
        return [row.data for row in np.empty((count, self._block_bytes), np.uint8)]


def _working_backends(context: TransferContext) -> dict[str, Backend]:
    *faster, last = backend_names(context.settings)
    backends: dict[str, Backend] = {}
    for name in faster:
        try:
            backends[name] = make_backend(name, context)
        except UsageError as error:
            log.warning("auto goes without %s. %s", name, error)
    return backends | {last: make_backend(last, context)}


def _addresses(source: str) -> dict[str, str]:
    return dict(part.split("=", 1) for part in source.split())

"""Copies KV between instances: chooses the backend for each peer, and splits copies in batches."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from itertools import islice

from kvferry.kv.blocks import Blocks, empty_blocks
from kvferry.kv.transfer.backend import Backend, TransferContext
from kvferry.kv.transfer.registry import backend_names, make_backend
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_AVOID_FAILED_S = 60.0
_UNQUEUED_BLOCKS = 4
"""A request is paused while its tail is copied, so a copy this small waits for no other."""


class KVTransfer:
    def __init__(self, context: TransferContext, own: dict[str, Backend] | None = None) -> None:
        """An engine's `own` backends take the place of those that the settings name."""
        self.context = context
        self._backends = own or (_working_backends(context) if context.block_bytes else {})
        self._failed_at: dict[tuple[str, str], float] = {}
        self._copy_slots = asyncio.Semaphore(context.settings.max_migration_concurrency)
        self.takes_tensors = any(backend.takes_tensors for backend in self._backends.values())

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        """Serves blocks to peers. Yields the `source` to fetch from: each backend's address."""
        async with AsyncExitStack() as stack:
            yield " ".join(
                [
                    f"{name}={await stack.enter_async_context(backend.listen())}"
                    for name, backend in self._backends.items()
                ]
            )

    def backend_for(self, source: str) -> str | None:
        """The fastest backend that reaches `source`, and hasn't recently failed to."""
        addresses, since = _addresses(source), time.monotonic() - _AVOID_FAILED_S
        self._failed_at = {pair: at for pair, at in self._failed_at.items() if at > since}
        shared = ((name, b) for name, b in self._backends.items() if name in addresses)
        able = (name for name, backend in shared if backend.reaches(addresses[name]))
        return min(able, key=lambda name: self._failed_at.get((source, name), since), default=None)

    def is_worth_trying(self, source: str) -> bool:
        name = self.backend_for(source)
        return name is not None and (source, name) not in self._failed_at

    async def fetch(
        self, source: str, hashes: list[BlockHash], into: list[memoryview] | None = None
    ) -> Blocks:
        """Yields the prefix of `hashes` that `source` holds, in `into` or else in new buffers.

        Raises `OSError` if the source breaks or stalls. Once this is closed, nothing is written.
        """
        if not (name := self.backend_for(source)):
            raise ConnectionError(f"{', '.join(self._backends)} can't reach another machine")
        backend, address = self._backends[name], _addresses(source)[name]
        size, block_bytes = backend.batch_blocks, backend.context.block_bytes

        def begin(start: int) -> tuple[asyncio.Task[int], list[memoryview]]:
            batch = hashes[start : start + size]
            targets = into[start : start + size] if into else empty_blocks(len(batch), block_bytes)
            return asyncio.create_task(backend.read(address, batch, targets)), targets

        async with self._copy_slots if len(hashes) > _UNQUEUED_BLOCKS else nullcontext():
            batches = map(begin, range(0, len(hashes), size))
            in_flight = deque(islice(batches, backend.window))
            try:
                while in_flight:
                    reading, targets = in_flight[0]
                    count = await reading
                    in_flight.popleft()
                    in_flight.extend(islice(batches, int(count == len(targets))))
                    for block in targets[:count]:
                        yield block
                    if count < len(targets):
                        return
            except OSError:
                self._failed_at[source, name] = time.monotonic()
                raise
            finally:
                for reading, _ in in_flight:
                    reading.cancel()
                await asyncio.gather(*(task for task, _ in in_flight), return_exceptions=True)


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

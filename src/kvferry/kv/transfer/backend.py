"""What a migration backend is: a way to read one batch of blocks from a peer."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kvferry.kv.blocks import PinBlocks
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.block_hashes import BlockHash
from kvferry.rpc.auth import Secret

T = TypeVar("T")

_threads = ThreadPoolExecutor(256, "transfer")


@dataclass(frozen=True)
class TransferContext:
    """The instance that a backend works for."""

    host: str
    secret: Secret
    settings: TransferSettings
    block_bytes: int
    pin_blocks: PinBlocks
    device: str = "cpu"


class Backend(ABC):
    batch_mb = 4
    window = 2
    """How many batches of one copy are under way at once."""
    takes_tensors = False
    """It copies from GPU to GPU, so it is lent and given blocks as they lie there."""

    def __init__(self, context: TransferContext) -> None:
        self.context = context
        megabytes = context.settings.migration_batch_mb or self.batch_mb
        self.batch_blocks = max(1, (megabytes << 20) // max(1, context.block_bytes))

    @abstractmethod
    def listen(self) -> AbstractAsyncContextManager[str]:
        """Lend blocks to peers meanwhile. Gives the address that they read from."""

    def reaches(self, address: str) -> bool:
        return True

    @abstractmethod
    async def read(self, address: str, hashes: list[BlockHash], into: list[memoryview]) -> int:
        """Copy the prefix of `hashes` that the peer holds, and return its length.

        Raises `OSError` if the peer breaks or is late. However this ends, even if it is cancelled,
        nothing is written to `into` afterwards.
        """

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """A lender waits no longer than this, so what a reader finishes late may not be whole."""
        limit_s = self.context.settings.transfer_timeout_s
        deadline = time.monotonic() + limit_s
        async with asyncio.timeout(limit_s):
            yield
        if time.monotonic() > deadline:
            raise TimeoutError


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    """If it is cancelled it still waits for the thread, which may be writing to a block."""
    work = asyncio.wrap_future(_threads.submit(function, *args))
    try:
        return await asyncio.shield(work)
    finally:
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:  # A deadline and an abort may both come.
                continue
        work.exception()


def scatter(data: Any, into: list[memoryview]) -> int:
    """Copy blocks that lie end to end, and count them. Unlike a view, numpy frees the GIL."""
    rows = np.frombuffer(data, np.uint8).reshape(-1, len(into[0]))
    for row, block in zip(rows, into, strict=False):
        np.asarray(block)[:] = row
    return min(len(rows), len(into))

"""The interface of a migration backend, which reads one batch of blocks from a peer."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from kvferry.kv.blocks import PinBlocks
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.block_hashes import BlockHash
from kvferry.rpc.auth import Secret
from kvferry.rpc.port import Port

T = TypeVar("T")

CAN_SHARE_MEMORY = hasattr(os, "memfd_create")

_threads = ThreadPoolExecutor(256, "transfer")


@dataclass(frozen=True)
class TransferContext:
    """What a backend needs from its instance."""

    host: str
    secret: Secret
    settings: TransferSettings
    block_bytes: int
    pin_blocks: PinBlocks
    device: str = "cpu"
    port: Port | None = None
    """The instance's own, if it has one. `tcp` then listens there."""


class Backend(ABC):
    batch_mb = 4
    window = 2
    """How many batches of one copy are under way at once."""
    takes_tensors = False
    """Whether it copies from GPU to GPU, and so takes blocks as the tensors that hold them."""

    def __init__(self, context: TransferContext) -> None:
        self.context = context
        megabytes = context.settings.migration_batch_mb or self.batch_mb
        self.batch_blocks = max(1, (megabytes << 20) // context.block_bytes)
        self.batch_bytes = self.batch_blocks * context.block_bytes

    @abstractmethod
    def listen(self) -> AbstractAsyncContextManager[str]:
        """Serves blocks to peers within the context, and yields the address to read from."""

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
        """The source unpins its blocks after this time, so a read that ends later is void."""
        limit_s = self.context.settings.transfer_timeout_s
        deadline = time.monotonic() + limit_s
        async with asyncio.timeout(limit_s):
            yield
        if time.monotonic() > deadline:
            raise TimeoutError


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    """Like `to_thread`, but if cancelled it waits for the thread, which may be writing a block."""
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

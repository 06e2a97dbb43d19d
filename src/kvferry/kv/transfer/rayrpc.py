"""The rayrpc backend: calls to the source's Ray actor return blocks through the object store."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import ray

from kvferry.kv.blocks import copy_blocks
from kvferry.kv.transfer.backend import Backend, TransferContext, on_a_thread
from kvferry.protocol.block_hashes import BlockHash


class BlockServer:
    """The base class of an actor that uses this backend. The actor must have a name."""

    context: ClassVar[TransferContext | None] = None

    async def read_blocks(self, hashes: list[BlockHash], signature: bytes) -> Any:
        """Calls `ray.put` itself, since Ray would copy a result after the blocks are unpinned."""
        context = BlockServer.context
        if not context or not hmac.compare_digest(signature, _signature(context, hashes)):
            return None
        async with context.pin_blocks(hashes) as blocks:
            return await on_a_thread(ray.put, list(map(np.asarray, blocks)))


class RayRpc(Backend):
    batch_mb = 32

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        BlockServer.context = self.context
        try:
            yield str(ray.get_runtime_context().get_actor_name())
        finally:
            BlockServer.context = None

    async def read(self, address: str, hashes: list[BlockHash], into: list[memoryview]) -> int:
        try:
            async with self.in_time():
                source = await asyncio.to_thread(_actor, address)
                stored = await source.read_blocks.remote(hashes, _signature(self.context, hashes))
                blocks = stored and await stored
        except (ray.exceptions.RayError, ValueError) as error:  # the latter if it has no such actor
            raise ConnectionError(str(error).partition("\n")[0]) from None
        if blocks is None:
            raise PermissionError("The peer has stopped serving, or has another cluster's secret.")
        copy_blocks(zip(blocks, into, strict=False))
        return len(blocks)


@lru_cache(maxsize=256)
def _actor(name: str) -> Any:
    return ray.get_actor(name)


def _signature(context: TransferContext, hashes: list[BlockHash]) -> bytes:
    return context.secret.sign("read", b"".join(hashes))

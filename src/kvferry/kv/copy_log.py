"""Which blocks an instance has copied from its peers, so that `kvferry check` can compare them."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import blake2b

from kvferry.kv.blocks import PinBlocks
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.control import Copies


class CopyLog:
    """It keeps nothing until it is first taken, which only a check does."""

    def __init__(self) -> None:
        self._copies: Copies | None = None

    def take(self) -> Copies:
        copies, self._copies = self._copies, Copies()
        return copies or Copies()

    @contextmanager
    def copying(self, hashes: list[BlockHash]) -> Iterator[Callable[[], None]]:
        """Yields what to call for each of `hashes`, as it arrives."""
        began, count = time.perf_counter(), 0

        def arrived() -> None:
            nonlocal count
            count += 1

        try:
            yield arrived
        finally:
            if self._copies:
                self._copies.hashes += hashes[:count]
                self._copies.duration_s += time.perf_counter() - began


async def digest_blocks(pin_blocks: PinBlocks, hashes: list[BlockHash]) -> list[bytes | None]:
    """Of each block as the engine holds it, or None. One at a time, as they needn't be a prefix."""
    digests: list[bytes | None] = []
    for block_hash in hashes:
        async with pin_blocks([block_hash]) as blocks:
            digests.append(blake2b(blocks[0], digest_size=16).digest() if blocks else None)
        await asyncio.sleep(0)  # Heartbeats must go on.
    return digests

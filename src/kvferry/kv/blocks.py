"""Blocks as bytes, the form in which engines, transfers and the store pass them on.

numpy is imported on first use, because an instance that moves no blocks starts faster without it.
"""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from kvferry.protocol.block_hashes import BlockHash

Blocks = AsyncGenerator[memoryview, None]
"""The bytes of one block after another."""
PinBlocks = Callable[[list[BlockHash]], AbstractAsyncContextManager[list[memoryview]]]
"""Gives the blocks of the longest held prefix of the hashes, and keeps them unchanged meanwhile."""


def empty_blocks(count: int, block_bytes: int) -> list[memoryview]:
    import numpy as np

    return [row.data for row in np.empty((count, block_bytes), np.uint8)]


def copy_blocks(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Copies each source to its target. Unlike a memoryview, numpy releases the GIL."""
    import numpy as np

    for source, target in pairs:
        np.asarray(target)[:] = source


def scatter(data: Any, into: list[memoryview]) -> int:
    """Copies the blocks that lie end to end in `data`, and returns how many."""
    view, size = memoryview(data), len(into[0])
    blocks = [view[start : start + size] for start in range(0, len(view), size)][: len(into)]
    copy_blocks(zip(blocks, into, strict=False))
    return len(blocks)

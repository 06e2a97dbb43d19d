"""Blocks as bytes, the form in which engines, transfers and the store pass them on."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager

from kvferry.protocol.block_hashes import BlockHash

Blocks = AsyncGenerator[memoryview, None]
"""The bytes of one block after another."""
PinBlocks = Callable[[list[BlockHash]], AbstractAsyncContextManager[list[memoryview]]]
"""The blocks of the longest prefix of the keys that is held. They stay as they are meanwhile."""

"""The prefix checkpoints of recent prompts, so that a turn hashes only the blocks that are new."""

from array import array
from collections.abc import Sequence

from blake3 import blake3
from cachetools import LRUCache

from kvferry.protocol.block_hashes import BlockHash, checkpoint_lengths, hash_block

_MOST_ENTRIES = 1 << 15
"""That is about 10 MB. A prompt of 100,000 tokens has some 60 entries."""
_LEAST_BLOCKS = 4
"""Hashing fewer blocks is as quick as looking them up."""


class CheckpointCache:
    """Maps a checkpoint and the tokens after it to the next checkpoint.

    One digest of those tokens costs far less than a hash for each of their blocks. A checkpoint
    descends from its root, so prompts with different salts share no entry.
    """

    def __init__(self) -> None:
        self._next: LRUCache[tuple[BlockHash, int, bytes], BlockHash] = LRUCache(_MOST_ENTRIES)

    def prefix_checkpoints(
        self, root: BlockHash, tokens: "array[int]", block_size: int
    ) -> list[tuple[BlockHash, int]]:
        """The same as `HashChain.prefix_checkpoints`."""
        found, last, start = [], root, 0
        for end in checkpoint_lengths(len(tokens), block_size):
            last, start = self._follow(last, tokens[start:end], block_size), end
            found.append((last, end))
        return found

    def _follow(self, parent: BlockHash, tokens: "array[int]", block_size: int) -> BlockHash:
        if len(tokens) < _LEAST_BLOCKS * block_size:
            return _hash_blocks(parent, tokens, block_size)
        key = parent, block_size, blake3(tokens.tobytes()).digest()
        if (known := self._next.get(key)) is None:
            known = self._next[key] = _hash_blocks(parent, tokens, block_size)
        return known


def _hash_blocks(parent: BlockHash, tokens: Sequence[int], block_size: int) -> BlockHash:
    for start in range(0, len(tokens), block_size):
        parent = hash_block(parent, tokens[start : start + block_size])
    return parent

"""The layers of a hybrid model that don't attend to the whole context, and what they keep.

Full attention needs one block for every block of tokens. Every other group keeps *entries* of
several blocks each, in the same pool, and has its own rule for which of them a prefix needs. An
entry is known by its end: the number of tokens up to the last one that it covers.
"""

from msgspec import Struct

from kvferry.protocol.block_hashes import blocks_for

GENERATION_PROMPT_TOKENS = 16
"""A template ends a prompt with up to so many tokens that it rewrites in the next turn."""


class SlidingWindow(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """An entry is the KV of one block of tokens. A prefix needs those of its last window."""

    width: int
    """The number of blocks in an entry."""
    window: int
    """How many positions a token attends to, its own included."""

    def key(self, end: int, block_size: int) -> int:
        """What a sequence files the entry under. It stays the same while the entry fills."""
        return (end - 1) // block_size

    def end(self, key: int, block_size: int) -> int:
        """Of the entry under that key, once it is full."""
        return (key + 1) * block_size

    def needed(self, tokens: int, block_size: int) -> list[int]:
        """The entries that it takes to continue after so many tokens."""
        return self.written(max(0, tokens + 1 - self.window), tokens, block_size)

    def written(self, start: int, end: int, block_size: int) -> list[int]:
        """The entries that a chunk writes to."""
        full = range((start // block_size + 1) * block_size, end, block_size)
        return [*full, end] if end > start else []

    def last_use(self, end: int) -> int:
        """The longest prefix that needs the entry."""
        return end + self.window - 2

    def most_entries(self, tokens: int, step_tokens: int, block_size: int) -> int:
        """How many a sequence holds at once, if it computes `step_tokens` at a time."""
        spanned = blocks_for(self.window + step_tokens, block_size) + 1
        return min(spanned, blocks_for(tokens, block_size))


class Recurrent(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """An entry is a snapshot of the state. A prefix needs the one at exactly its end.

    A step reads one snapshot and writes another. So the state before a step in flight can still be
    copied, and any number of sequences can run from one snapshot.
    """

    width: int

    def key(self, end: int, block_size: int) -> int:
        return end

    def end(self, key: int, block_size: int) -> int:
        return key

    def needed(self, tokens: int, block_size: int) -> list[int]:
        return [tokens] if tokens else []

    def written(self, start: int, end: int, block_size: int) -> list[int]:
        return [end]

    def last_use(self, end: int) -> int:
        return end

    def most_entries(self, tokens: int, step_tokens: int, block_size: int) -> int:
        return 2


CacheGroup = SlidingWindow | Recurrent

Entries = dict[int, list[int]]
"""The blocks of some entries of one group, by `key`."""

"""One sequence's tokens, and the blocks that hold their KV."""

from typing import NamedTuple

from kvferry.blocks.pool import BlockPool
from kvferry.protocol.keys import Key, KeyChain, blocks_for, is_landmark


class Wanted(NamedTuple):
    key: Key
    block: int
    computed: int
    """What the table's `computed` will be once this block has come."""


class BlockTable:
    """The KV of the first `computed` tokens is valid, and each full block of it has its key.

    The last token is never reused from anywhere, since computing it is what yields the next.
    """

    def __init__(self, pool: BlockPool, root: Key, tokens: list[int]) -> None:
        self.root = root
        self.tokens = list(tokens)
        self.blocks: list[int] = []
        self.computed = 0
        self._pool = pool
        self._size = pool.block_size
        self._keys = KeyChain(root, self.tokens, self._size)

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens), self._size) - len(self.blocks)

    def reserve(self) -> bool:
        """Get a block for every token, reusing what is cached. On failure, hold nothing."""
        self.reuse_cached()
        if self.grow():
            return True
        self.release()
        return False

    def grow(self) -> bool:
        """Get the missing blocks, or none of them."""
        missing = self.missing_blocks
        if missing > self._pool.free:
            return False
        self.blocks += [self._pool.allocate() for _ in range(missing)]
        return True

    def reuse_cached(self) -> None:
        first, reusable = self.computed // self._size, (len(self.tokens) - 1) // self._size
        hits = self._pool.pin_prefix(map(self._keys.full, range(first, reusable)))
        if hits:
            end = first + len(hits)
            self._pool.unpin(self.blocks[first:end])
            self.blocks[first:end] = hits
            self.computed = end * self._size

    def advance(self, computed: int) -> None:
        """Record that the KV is now valid up to `computed`."""
        for index in range(self.computed // self._size, computed // self._size):
            key, landmark = self._keys.full(index), is_landmark(index + 1)
            self.blocks[index] = self._pool.seal(self.blocks[index], key, landmark=landmark)
        self.computed = computed

    def append(self, tokens: list[int]) -> None:
        """Add what a step yielded. It has computed the KV of all before the last of them."""
        if len(tokens) > 1:
            self.tokens += tokens[:-1]
            if len(self.tokens) > len(self.blocks) * self._size:
                has_grown = self.grow()
                assert has_grown
        self.advance(len(self.tokens))
        self.tokens.append(tokens[-1])

    def seal_tail(self) -> None:
        """Key the partly filled block, so that it can be read. The sequence must run no further."""
        index, rest = divmod(self.computed, self._size)
        if rest:
            tail = self._pool.seal(self.blocks[index], self._keys.ending_at(self.computed))
            # A step in flight may still be reading the old list.
            self.blocks = [*self.blocks[:index], tail, *self.blocks[index + 1 :]]

    def wanted(self, *, tail: bool) -> list[Wanted]:
        """What a source could supply."""
        reusable = len(self.tokens) - 1
        ends = list(range((self.computed // self._size + 1) * self._size, reusable + 1, self._size))
        if tail and reusable % self._size and reusable > self.computed:
            ends.append(reusable)
        return [
            Wanted(self._keys.ending_at(n), self.blocks[(n - 1) // self._size], n) for n in ends
        ]

    def release(self) -> None:
        self._pool.unpin(self.blocks)
        self.blocks = []
        self.computed = 0

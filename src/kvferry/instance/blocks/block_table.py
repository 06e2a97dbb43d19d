"""One sequence's tokens, and the blocks that hold their KV."""

from enum import Enum, auto
from typing import NamedTuple

from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.block_hashes import BlockHash, HashChain, blocks_for, is_checkpoint


class Admission(Enum):
    NOW = auto()
    LATER = auto()
    NEVER = auto()


class Wanted(NamedTuple):
    block_hash: BlockHash
    block: int
    computed: int
    """What the table's `computed` will be once this block has come."""


class BlockTable:
    """The KV of the first `computed` tokens is valid, and each full block of it has its hash.

    The last token is never reused from anywhere, since computing it is what yields the next.
    """

    def __init__(self, pool: DevicePool, root: BlockHash, tokens: list[int]) -> None:
        self.root = root
        self.tokens = list(tokens)
        self.blocks: list[int] = []
        self.computed = 0
        self.swapped = 0
        """How many tokens' KV is pinned in host memory."""
        self.from_host = 0
        """How many tokens' KV has come from there."""
        self._host_blocks: list[int] = []
        self._pool = pool
        self._size = pool.block_size
        self._hashes = HashChain(root, self.tokens, self._size)

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens), self._size) - len(self.blocks)

    @property
    def can_ever_fit(self) -> bool:
        return len(self.tokens) <= self._pool.total * self._size

    def reserve(self, watermark: int = 0, lookahead: int = 0) -> Admission:
        """Get a block for every token, with what KV the device and the host have, or get none.

        A newcomer must leave `watermark` blocks and `lookahead` slots free, unless it is alone.
        """
        pool, is_new, is_alone = self._pool, not self.blocks, not self._pool.held
        self.reuse_cached()
        needed = self.missing_blocks
        if is_new and not is_alone:
            slots = len(self.tokens) + lookahead
            needed = blocks_for(slots, self._size) - len(self.blocks) + watermark
        if needed > pool.free:
            self._leave_device()
            return Admission.LATER if self.can_ever_fit else Admission.NEVER
        # Pinned first, because the blocks that growing evicts take host blocks.
        ends = self._ends(self.swapped or self._reusable) if is_new and pool.host.total else []
        found = pool.host.pin_prefix(map(self._hashes.ending_at, ends))
        self.grow()
        if found:
            pool.swap_in(found, self.blocks[self.computed // self._size :])
            self.from_host += ends[len(found) - 1] - self.computed
            self.advance(ends[len(found) - 1])
            pool.host.unpin(found)
        self._leave_host()
        return Admission.NOW

    def grow(self) -> bool:
        """Get the missing blocks, or none of them."""
        missing = self.missing_blocks
        if missing > self._pool.free:
            return False
        self.blocks += [self._pool.allocate() for _ in range(missing)]
        return True

    def stretch(self, slots: int) -> int:
        """Get up to that many slots past the last token, for one step. Returns how many it has."""
        wanted = blocks_for(len(self.tokens) + slots, self._size) - len(self.blocks)
        self.blocks += [self._pool.allocate() for _ in range(min(wanted, self._pool.free))]
        return min(slots, len(self.blocks) * self._size - len(self.tokens))

    def trim(self) -> None:
        """Give back the blocks that `stretch` got, and no token came to need."""
        needed = blocks_for(len(self.tokens), self._size)
        self._pool.unpin(self.blocks[needed:])
        del self.blocks[needed:]

    def reuse_cached(self) -> None:
        first, reusable = self.computed // self._size, self._reusable // self._size
        hits = self._pool.pin_prefix(map(self._hashes.full, range(first, reusable)))
        if hits:
            end = first + len(hits)
            self._pool.unpin(self.blocks[first:end])
            self.blocks[first:end] = hits
            self.computed = end * self._size

    def advance(self, computed: int) -> None:
        """Record that the KV is now valid up to `computed`."""
        for index in range(self.computed // self._size, computed // self._size):
            block_hash, checkpoint = self._hashes.full(index), is_checkpoint(index + 1)
            self.blocks[index] = self._pool.seal(
                self.blocks[index], block_hash, checkpoint=checkpoint
            )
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
        """Hash the partly filled block, so that it can be read. The sequence must not run on."""
        index, rest = divmod(self.computed, self._size)
        if rest:
            tail = self._pool.seal(self.blocks[index], self._hashes.ending_at(self.computed))
            # A step in flight may still be reading the old list.
            self.blocks = [*self.blocks[:index], tail, *self.blocks[index + 1 :]]

    def wanted(self, *, tail: bool) -> list[Wanted]:
        """What a source could supply."""
        ends = self._ends(self._reusable - (0 if tail else self._reusable % self._size))
        return [Wanted(self._hashes.ending_at(n), self._block_at(n), n) for n in ends]

    def awaits(self, wanted: list[Wanted]) -> bool:
        """Whether the blocks that it lacks are still its own. It may have been preempted."""
        return all(self._block_at(n) == block for _, block, n in wanted if n > self.computed)

    def swap_out(self) -> bool:
        """Leave the device. Returns whether the host had room to keep all of the KV."""
        ends = self._ends(self.computed, start=0) if self._pool.host.total else []
        copies = self._pool.swap_out([(self._hashes.ending_at(n), self._block_at(n)) for n in ends])
        if copies:
            self._host_blocks, self.swapped = copies, self.computed
        self._leave_device()
        return bool(copies)

    def release(self) -> None:
        self._leave_device()
        self._leave_host()

    @property
    def _reusable(self) -> int:
        return len(self.tokens) - 1

    def _ends(self, length: int, start: int | None = None) -> list[int]:
        """Where each block ends, from `start` or else `computed`, with the last cut at `length`."""
        start = self.computed if start is None else start
        full = range((start // self._size + 1) * self._size, length, self._size)
        return [*full, length] if length > start else []

    def _block_at(self, end: int) -> int:
        return self.blocks[(end - 1) // self._size]

    def _leave_device(self) -> None:
        self._pool.unpin(self.blocks)
        self.blocks, self.computed = [], 0

    def _leave_host(self) -> None:
        self._pool.host.unpin(self._host_blocks)
        self._host_blocks, self.swapped = [], 0

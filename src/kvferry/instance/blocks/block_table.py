"""One sequence's tokens, and the blocks that hold their KV."""

from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.block_hashes import BlockHash, HashChain, blocks_for, is_checkpoint
from kvferry.protocol.cache_groups import Entries


class Admission(Enum):
    NOW = auto()
    LATER = auto()
    NEVER = auto()


class Wanted(NamedTuple):
    block_hash: BlockHash
    block: int
    computed: int
    """What the table's `computed` will be once this block has come."""
    is_entry: bool = False
    """It is part of a cache group's entry, and of use only with all the others that are wanted."""


class BlockTable:
    """The KV of the first `computed` tokens is valid, and each full block of it has its hash.

    The last token is never reused from anywhere, since computing it is what yields the next.
    """

    def __init__(self, pool: DevicePool, root: BlockHash, tokens: list[int]) -> None:
        self.root = root
        self.tokens = list(tokens)
        self.blocks: list[int] = []
        self.filled = 0
        """How many tokens' KV `blocks` hold."""
        self.swapped = 0
        """How many tokens' KV is pinned in host memory."""
        self.from_host = 0
        """How many tokens' KV has come from there."""
        self._host_blocks: list[int] = []
        self._pool = pool
        self._size = pool.block_size
        self._hashes = HashChain(root, self.tokens, self._size)

    @property
    def computed(self) -> int:
        """Where the sequence goes on from."""
        return self.filled

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens), self._size) - len(self.blocks)

    @property
    def can_ever_fit(self) -> bool:
        return len(self.tokens) <= self._pool.total * self._size

    def hash_at(self, blocks: int) -> BlockHash:
        """That of the prefix of so many blocks."""
        return self._hashes.full(blocks - 1)

    def full_hashes(self, tokens: int) -> list[BlockHash]:
        return self._hashes.first(tokens // self._size)

    def reserve(self, watermark: int = 0, lookahead: int = 0) -> Admission:
        """Get a block for every token, with what KV the device and the host have, or get none.

        A newcomer must leave `watermark` blocks and `lookahead` slots free, unless it is alone.
        """
        pool, is_new, is_alone = self._pool, not self.blocks, not self._pool.held
        self.reuse_cached()
        needed = self.missing_blocks
        if is_new and not is_alone:
            slots = len(self.tokens) + lookahead
            ahead = blocks_for(slots, self._size) - blocks_for(len(self.tokens), self._size)
            needed += ahead + watermark
        if needed > pool.free:
            self._leave_device()
            return Admission.LATER if self.can_ever_fit else Admission.NEVER
        # Pinned first, because the blocks that growing evicts take host blocks.
        ends = self._ends(self.swapped or self._reusable) if is_new and pool.host.total else []
        found = pool.host.pin_prefix(map(self._hashes.ending_at, ends))
        self.grow()
        if found:
            pool.swap_in(found, self.blocks[self.filled // self._size :])
            self.from_host += ends[len(found) - 1] - self.filled
            self._fill(ends[len(found) - 1])
            pool.host.unpin(found)
        self._leave_host()
        return Admission.NOW

    def grow(self) -> bool:
        """Get the missing blocks, or none of them."""
        if self.missing_blocks > self._pool.free:
            return False
        missing = blocks_for(len(self.tokens), self._size) - len(self.blocks)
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
        first, reusable = self.filled // self._size, self._reusable // self._size
        pool, hashes = self._pool, map(self._hashes.full, range(first, reusable))
        hits = pool.pin_prefix(takewhile(pool.is_usable, hashes) if pool.background else hashes)
        if hits:
            end = first + len(hits)
            self._pool.unpin(self.blocks[first:end])
            self.blocks[first:end] = hits
            self.filled = end * self._size

    def next_chunk(self, count: int) -> tuple[int, tuple[Entries, ...]]:
        """Where a step of up to `count` tokens ends, and the entries that it uses."""
        return self.filled + count, ()

    def advance(self, computed: int) -> None:
        """Record that a step has computed the KV up to `computed`."""
        self._fill(computed)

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
        index, rest = divmod(self.filled, self._size)
        if rest:
            tail = self._pool.seal(self.blocks[index], self._hashes.ending_at(self.filled))
            # A step in flight may still be reading the old list.
            self.blocks = [*self.blocks[:index], tail, *self.blocks[index + 1 :]]

    def wanted(self, *, tail: bool) -> list[Wanted]:
        """What a source could supply."""
        ends = self._ends(self._reusable - (0 if tail else self._reusable % self._size))
        return [Wanted(self._hashes.ending_at(n), self._block_at(n), n) for n in ends]

    def awaits(self, wanted: list[Wanted]) -> bool:
        """Whether the blocks that it lacks are still its own. It may have been preempted."""
        lacking = (w for w in wanted if w.computed > self.filled and not w.is_entry)
        return all(self._block_at(w.computed) == w.block for w in lacking)

    def receive(self, arrived: list[Wanted], computed: int) -> None:
        """Take what a fetch has brought, which is the KV up to `computed`."""
        self._fill(computed)

    def wanted_instead(self, tried: list[Wanted]) -> list[Wanted]:
        """What else to ask a source for, if it lacked some of `tried`."""
        return []

    def keep_prefix(self, tokens: int) -> None:
        """Another sequence is likely to share this many tokens. Full attention keeps them all."""

    def kept_entries(self, start: int, end: int) -> list[list[BlockHash]]:
        """What each prefix that is kept, of a length in this range, needs besides `blocks`."""
        return []

    def swap_out(self) -> bool:
        """Leave the device. Returns whether the host had room to keep all of the KV."""
        copies = self._pool.swap_out(self._contents() if self._pool.host.total else [])
        if copies:
            self._host_blocks, self.swapped = copies, self.filled
        self._leave_device()
        return bool(copies)

    def release(self) -> None:
        self._leave_device()
        self._leave_host()

    @property
    def _reusable(self) -> int:
        return len(self.tokens) - 1

    def _fill(self, tokens: int) -> None:
        for index in range(self.filled // self._size, tokens // self._size):
            block_hash, checkpoint = self._hashes.full(index), is_checkpoint(index + 1)
            self.blocks[index] = self._pool.seal(
                self.blocks[index], block_hash, checkpoint=checkpoint
            )
        self.filled = max(self.filled, tokens)

    def _contents(self) -> list[tuple[BlockHash, int]]:
        """Each block that it takes to go on, with the hash of what is in it."""
        ends = self._ends(self.filled, start=0)
        return [(self._hashes.ending_at(n), self._block_at(n)) for n in ends]

    def _ends(self, length: int, start: int | None = None) -> list[int]:
        """Where each block ends, from `start` or else `filled`, with the last cut at `length`."""
        start = self.filled if start is None else start
        full = range((start // self._size + 1) * self._size, length, self._size)
        return [*full, length] if length > start else []

    def _block_at(self, end: int) -> int:
        return self.blocks[(end - 1) // self._size]

    def _leave_device(self) -> None:
        self._pool.unpin(self.blocks)
        self.blocks, self.filled = [], 0

    def _leave_host(self) -> None:
        self._pool.host.unpin(self._host_blocks)
        self._host_blocks, self.swapped = [], 0

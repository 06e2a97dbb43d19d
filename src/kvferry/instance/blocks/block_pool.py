"""The block allocator. It knows pins and block hashes, and nothing of sequences."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import Presence


class BlockPool:
    """Every block is *held* (pinned), *cached* (hashed, and evictable) or *empty*."""

    def __init__(
        self, total: int, block_size: int, on_evict: Callable[[int, BlockHash, bool], None]
    ) -> None:
        """`on_evict` hears of a cached block before it is reused, and whether it was demoted."""
        self.total = total
        self.block_size = block_size
        self._on_evict = on_evict
        self._pins = [0] * total
        self._hash_of: list[BlockHash | None] = [None] * total
        self._block_of: dict[BlockHash, int] = {}
        self._empty = list(reversed(range(total)))
        self._cached: OrderedDict[int, BlockHash] = OrderedDict()  # least recently used first
        self._demoted: set[int] = set()
        self.prefix_checkpoints: dict[BlockHash, Presence] = {}
        self.checkpoint_changes: dict[BlockHash, Presence] = {}

    def __contains__(self, block_hash: BlockHash) -> bool:
        return block_hash in self._block_of

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def held(self) -> int:
        return self.total - self.free

    def allocate(self) -> int:
        """Pin a block to write to. The caller has checked that one is `free`."""
        if self._empty:
            self._pins[block := self._empty.pop()] = 1
            return block
        block, block_hash = self._cached.popitem(last=False)
        del self._block_of[block_hash]
        self._hash_of[block], self._pins[block] = None, 1
        self._on_evict(block, block_hash, block in self._demoted)
        self._demoted.discard(block)
        return block

    def seal(self, block: int, block_hash: BlockHash, *, checkpoint: bool = False) -> int:
        """Give a written block its hash. Returns the block to keep, as each hash has only one."""
        twin = self._block_of.setdefault(block_hash, block)
        if twin == block:
            self._hash_of[block] = block_hash
            if checkpoint:
                self._note_checkpoint(block_hash, Presence.HELD)
        else:
            self.pin([twin])
            self.unpin([block])
        return twin

    def hash_of(self, block: int) -> BlockHash | None:
        return self._hash_of[block]

    def demote(self, hashes: Iterable[BlockHash]) -> None:
        """These are unlikely to be used again, so they are evicted first."""
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is not None and block in self._cached:
                self._cached.move_to_end(block, last=False)
                self._demoted.add(block)

    def touch(self, hashes: Sequence[BlockHash]) -> None:
        """Count a prefix as just used."""
        for block_hash in reversed(hashes):
            if (block := self._block_of.get(block_hash)) is not None and block in self._cached:
                self._cached.move_to_end(block)

    def pin_prefix(self, hashes: Iterable[BlockHash]) -> list[int]:
        """Pin the blocks of `hashes`, up to the first that isn't here."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        self.pin(blocks)
        return blocks

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._pins[block]:
                self._demoted.discard(block)
                if (block_hash := self._cached.pop(block)) in self.prefix_checkpoints:
                    self._note_checkpoint(block_hash, Presence.HELD)
            self._pins[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, but not the other way round.
        for block in reversed(blocks):
            assert self._pins[block] > 0
            self._pins[block] -= 1
            if self._pins[block]:
                continue
            if (block_hash := self._hash_of[block]) is None:
                self._empty.append(block)
            else:
                self._cached[block] = block_hash
                if block_hash in self.prefix_checkpoints:
                    self._note_checkpoint(block_hash, Presence.CACHED)

    def _note_checkpoint(self, block_hash: BlockHash, presence: Presence) -> None:
        self.prefix_checkpoints[block_hash] = self.checkpoint_changes[block_hash] = presence

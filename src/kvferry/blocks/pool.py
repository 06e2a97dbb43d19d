"""The block allocator. It knows pins and keys, and nothing of sequences."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvferry.protocol.keys import Key
from kvferry.protocol.terms import Presence


class BlockPool:
    """Every block is *held* (pinned), *cached* (keyed, and evictable) or *empty*."""

    def __init__(self, total: int, block_size: int, on_evict: Callable[[int, Key], None]) -> None:
        """`on_evict` hears of a cached block before it is given out again."""
        self.total = total
        self.block_size = block_size
        self._on_evict = on_evict
        self._pins = [0] * total
        self._key_of: list[Key | None] = [None] * total
        self._block_of: dict[Key, int] = {}
        self._empty = list(reversed(range(total)))
        self._cached: OrderedDict[int, Key] = OrderedDict()  # least recently used first
        self.landmarks: dict[Key, Presence] = {}
        self.landmark_changes: dict[Key, Presence] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._block_of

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
            block = self._empty.pop()
        else:
            block, key = self._cached.popitem(last=False)
            del self._block_of[key]
            self._key_of[block] = None
            self._on_evict(block, key)
        self._pins[block] = 1
        return block

    def seal(self, block: int, key: Key, *, landmark: bool = False) -> int:
        """Give a written block its key. Returns the block to keep: a key is stored only once."""
        twin = self._block_of.setdefault(key, block)
        if twin == block:
            self._key_of[block] = key
            if landmark:
                self._note_landmark(key, Presence.HELD)
        else:
            self.pin([twin])
            self.unpin([block])
        return twin

    def pin_prefix(self, keys: Iterable[Key]) -> list[int]:
        """Pin the blocks of `keys`, up to the first that isn't here."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        self.pin(blocks)
        return blocks

    def pin(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._pins[block] and (key := self._cached.pop(block)) in self.landmarks:
                self._note_landmark(key, Presence.HELD)
            self._pins[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, but not the other way round.
        for block in reversed(blocks):
            assert self._pins[block] > 0
            self._pins[block] -= 1
            if self._pins[block]:
                continue
            if (key := self._key_of[block]) is None:
                self._empty.append(block)
            else:
                self._cached[block] = key
                if key in self.landmarks:
                    self._note_landmark(key, Presence.CACHED)

    def _note_landmark(self, key: Key, presence: Presence) -> None:
        self.landmarks[key] = self.landmark_changes[key] = presence

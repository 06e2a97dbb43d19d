"""The block table of a hybrid model, which holds the entries of its cache groups too."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain

from kvferry.instance.blocks.block_table import Admission, BlockTable, Wanted
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.instance.blocks.kept_prefixes import KeptPrefixes
from kvferry.protocol.block_hashes import BlockHash, group_hash
from kvferry.protocol.cache_groups import Entries, Recurrent
from kvferry.protocol.types import Capacity

Entry = tuple[int, int]
"""The number of a group, and the end of one of its entries."""


class HybridTable(BlockTable):
    """`computed` is the longest prefix that every group can serve, so it may be below `filled`.

    The table holds the entries that `computed` needs. It also holds blank blocks, which become
    the entries that a step or a fetch writes.
    """

    def __init__(
        self, pool: DevicePool, root: BlockHash, tokens: list[int], capacity: Capacity
    ) -> None:
        super().__init__(pool, root, tokens)
        self._capacity = capacity
        self._groups = capacity.groups
        self._is_recurrent = any(isinstance(group, Recurrent) for group in self._groups)
        self._computed = 0
        self._entries: list[Entries] = [{} for _ in self._groups]
        self._blank: list[int] = []
        self._kept = KeptPrefixes(capacity)
        self._passed: list[deque[tuple[int, Entry]]] = [deque() for _ in self._groups]
        """Entries that no kept prefix needs, each with its last use, oldest first."""

    @property
    def computed(self) -> int:
        return self._computed

    @property
    def missing_blocks(self) -> int:
        return super().missing_blocks + max(0, -self._surplus)

    @property
    def can_ever_fit(self) -> bool:
        return self._capacity.blocks_for(len(self.tokens)) <= self._pool.total

    def reserve(self, watermark: int = 0, lookahead: int = 0) -> Admission:
        # Later, a fetch may be writing to the blank blocks that swapping in would take.
        is_new = not self.blocks
        admission = super().reserve(watermark, lookahead)
        if admission is Admission.NOW and is_new and self._pool.host.total:
            self._reuse_entries(from_host=True)
        return admission

    def grow(self) -> bool:
        return super().grow() and self._stock(len(self._blank) - self._surplus)

    def stretch(self, slots: int) -> int:
        """A state can't be rewound after a wrong guess. A window takes what fits its block."""
        return 0 if self._is_recurrent else min(slots, -len(self.tokens) % self._size)

    def reuse_cached(self) -> None:
        super().reuse_cached()
        self._reuse_entries(from_host=False)

    def next_chunk(self, count: int) -> tuple[int, tuple[Entries, ...]]:
        start, end = self._computed, self._computed + count
        self._kept.note_shared(start, self.filled)
        if self._is_recurrent:
            end = self._kept.snapshot_end(start, end, len(self.tokens))
        for group, entries in zip(self._groups, self._entries, strict=True):
            for written in group.written(start, end, self._size):
                if (key := group.key(written, self._size)) not in entries:
                    entries[key] = [self._blank.pop() for _ in range(group.width)]
        return end, tuple(map(dict, self._entries))

    def advance(self, computed: int) -> None:
        self._fill(computed)
        for number, group in enumerate(self._groups):
            ends = group.written(self._computed, computed, self._size)
            self._seal((number, end) for end in ends if not end % self._size)
        self._move_to(computed)

    def seal_tail(self) -> None:
        super().seal_tail()
        self._seal(entry for entry in self._needs(self._computed) if entry[1] % self._size)

    def wanted(self, *, tail: bool) -> list[Wanted]:
        length = self._reusable - (0 if tail else self._reusable % self._size)
        return super().wanted(tail=tail) + self._wanted_entries(length)

    def receive(self, arrived: list[Wanted], computed: int) -> None:
        self._fill(max((w.computed for w in arrived if not w.is_entry), default=0))
        blank = set(self._blank)
        blocks = {w.block_hash: w.block for w in arrived if w.is_entry and w.block in blank}
        is_ahead = self._computed < computed <= self.filled
        if is_ahead and all(map(blocks.__contains__, self._lacking_hashes(computed))):
            self._resume_at(computed, blocks)

    def wanted_instead(self, tried: list[Wanted]) -> list[Wanted]:
        """A source doesn't say for which prefixes it has entries, so try the likely ones."""
        if not tried[-1].is_entry:
            return []
        shorter = (n for n in self._kept.likely(self.filled) if n < tried[-1].computed)
        return self._wanted_entries(max(shorter, default=0))

    def keep_prefix(self, tokens: int) -> None:
        self._kept.add(tokens)

    def kept_entries(self, start: int, end: int) -> list[list[BlockHash]]:
        return [list(self._hashes_of(self._needs(n))) for n in self._kept.between(start, end)]

    @property
    def _surplus(self) -> int:
        """How many more blocks it holds for the groups than it needs."""
        length, held = len(self.tokens), len(self._blank)
        for group, entries in zip(self._groups, self._entries, strict=True):
            held += group.width * len(entries)
        return held - self._capacity.group_blocks(length, length - self._computed)

    def _stock(self, count: int) -> bool:
        """Hold at least so many blank blocks, if that many are free."""
        if (missing := count - len(self._blank)) > self._pool.free:
            return False
        self._blank += [self._pool.allocate() for _ in range(missing)]
        return True

    def _needs(self, tokens: int) -> list[Entry]:
        ends = (group.needed(tokens, self._size) for group in self._groups)
        return [(number, end) for number, some in enumerate(ends) for end in some]

    def _lacking(self, tokens: int) -> list[Entry]:
        """What a longer prefix needs besides the full entries that it holds."""
        return [e for e in self._needs(tokens) if e[1] > self._computed // self._size * self._size]

    def _lacking_hashes(self, tokens: int) -> Iterable[BlockHash]:
        return self._hashes_of(self._lacking(tokens))

    def _hashes_of(self, entries: Iterable[Entry]) -> Iterable[BlockHash]:
        for number, end in entries:
            block_hash = self._hashes.ending_at(end)
            for part in range(self._groups[number].width):
                yield group_hash(block_hash, number, part)

    def _key(self, entry: Entry) -> int:
        return self._groups[entry[0]].key(entry[1], self._size)

    def _seal(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            held, key = self._entries[entry[0]], self._key(entry)
            held[key] = list(map(self._pool.seal, held[key], self._hashes_of([entry])))

    def _wanted_entries(self, tokens: int) -> list[Wanted]:
        hashes = list(self._lacking_hashes(tokens)) if tokens > self._computed else []
        blocks = self._blank if self._stock(len(hashes)) else []
        return [Wanted(*pair, tokens, is_entry=True) for pair in zip(hashes, blocks, strict=False)]

    def _reuse_entries(self, *, from_host: bool) -> None:
        """Go on from the longest prefix for which this instance has every entry."""
        pool, size = self._pool, self._size
        lengths: Iterable[int] = range(self.filled // size * size, self._computed, -size)
        if from_host and self.filled % size and self.filled > self._computed:  # It was swapped out.
            lengths = chain([self.filled], lengths)
        for length in lengths:
            found = (
                (end % size == 0 and pool.is_usable(block_hash))
                or (from_host and block_hash in pool.host)
                for number, end in self._lacking(length)
                for block_hash in self._hashes_of([(number, end)])
            )
            if all(found):
                self._take_cached(length)
                return

    def _take_cached(self, tokens: int) -> None:
        pool, lacking = self._pool, self._lacking(tokens)
        # A partly filled entry is still to be written to, so it can't be shared.
        shareable = self._hashes_of(entry for entry in lacking if not entry[1] % self._size)
        shared = [block_hash for block_hash in shareable if block_hash in pool]
        blocks = dict(zip(shared, pool.pin_prefix(shared), strict=True))
        copied = [block_hash for block_hash in self._hashes_of(lacking) if block_hash not in blocks]
        on_host = pool.host.pin_prefix(copied)
        if self._stock(len(copied)):
            pool.swap_in(on_host, self._blank)
            self._resume_at(tokens, blocks | dict(zip(copied, self._blank, strict=False)))
        else:
            pool.unpin(list(blocks.values()))
        pool.host.unpin(on_host)

    def _resume_at(self, tokens: int, blocks: Mapping[BlockHash, int]) -> None:
        """Skip ahead. `blocks` has all that is lacking, and each is blank or newly pinned."""
        lacking, taken = self._lacking(tokens), set[int]()
        for entry in lacking:
            held, key = self._entries[entry[0]], self._key(entry)
            self._blank += held.get(key, [])  # the same entry, less far filled
            held[key] = [blocks[block_hash] for block_hash in self._hashes_of([entry])]
            taken.update(held[key])
        self._blank = [block for block in self._blank if block not in taken]
        self._seal(entry for entry in lacking if not entry[1] % self._size)
        self._kept.add(tokens)
        self._move_to(tokens)
        if self.blocks and not super().missing_blocks:
            self.grow()

    def _move_to(self, computed: int) -> None:
        """Let go of the entries that the sequence has passed."""
        self._computed, size = computed, self._size
        for number, group in enumerate(self._groups):
            held, passed = self._entries[number], self._passed[number]
            first = group.key(group.needed(computed, size)[0], size)
            for key in sorted(key for key in held if key < first):
                blocks, end = held.pop(key), group.end(key, size)
                if self._pool.hash_of(blocks[0]) is None:
                    self._blank += blocks
                    continue
                self._pool.unpin(blocks)
                if not self._kept.between(end - 1, last_use := group.last_use(end)):
                    passed.append((last_use, (number, end)))
            # The last two block boundaries stay in reach, for a prefetch and for the next turn.
            while passed and passed[0][0] < (computed // size - 1) * size:
                self._pool.demote(self._hashes_of([passed.popleft()[1]]))
        surplus = min(self._surplus, len(self._blank))
        self._pool.unpin([self._blank.pop() for _ in range(surplus)])

    def _contents(self) -> list[tuple[BlockHash, int]]:
        needs = self._needs(self._computed)
        blocks = chain.from_iterable(self._entries[entry[0]][self._key(entry)] for entry in needs)
        return super()._contents() + list(zip(self._hashes_of(needs), blocks, strict=True))

    def _leave_device(self) -> None:
        super()._leave_device()
        for held in self._entries:
            self._pool.unpin(list(chain.from_iterable(held.values())))
            held.clear()
        self._pool.unpin(self._blank)
        # Their entries were passed long ago, and would be evicted before the blocks they go with.
        for length in self._kept.latest(self._computed):
            self._pool.unpin(self._pool.pin_prefix(self._hashes_of(self._needs(length))))
        self._computed, self._blank = 0, []
        self._passed = [deque() for _ in self._groups]

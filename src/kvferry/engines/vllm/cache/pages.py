"""Which pages of vLLM's cache a prefix needs, and the hashes by which they are known.

vLLM sorts a model's layers into groups. A *page* is one block of one group, and is what moves. A
model with only full attention has one group, so its pages are its blocks.
"""

from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from msgspec import Struct

from kvferry.protocol.block_hashes import BlockHash, HashChain, blocks_for, hash_block


class PageGroup(Struct, frozen=True, array_like=True):
    page_size: int
    reach: int | None = None
    """How many of a prefix's last tokens the group needs, if not all of them."""
    is_recurrent: bool = False
    """Its page is the state at the page's end, so it is of use only when it is full."""

    def first_needed(self, tokens: int) -> int:
        return 0 if self.reach is None else max(0, tokens - self.reach) // self.page_size


class Page(NamedTuple):
    group: int
    position: int


class PageLayout:
    def __init__(self, groups: tuple[PageGroup, ...]) -> None:
        self.groups = groups
        self.block_size = lcm(*(group.page_size for group in groups))
        """A block of the instance's is a whole number of pages in every group."""
        self.full = [id for id, group in enumerate(groups) if group.reach is None]
        self.bounded = [id for id, group in enumerate(groups) if group.reach is not None]

    def pages(self, start: int, end: int) -> list[Page]:
        """What it takes to extend a prefix of `start` tokens to `end`.

        Windows and states come first, since a running source soon lets go of them.
        """
        return [page for id in self.bounded + self.full for page in self.pages_of(id, start, end)]

    def pages_of(self, id: int, start: int, end: int) -> list[Page]:
        size, first = self.groups[id].page_size, self.groups[id].first_needed(end)
        return [Page(id, at) for at in range(max(first, start // size), blocks_for(end, size))]

    def hashes(self, chain: HashChain, pages: Iterable[Page], end: int) -> list[BlockHash]:
        """The hashes of pages of the prefix of `end` tokens."""
        hashes = []
        for id, position in pages:
            block, part = divmod(position, self._pages_per_block(id))
            block_hash = chain.ending_at(min((block + 1) * self.block_size, end))
            hashes.append(self._hash(block_hash, id, part))
        return hashes

    def runs_to_store(self, block_hashes: list[BlockHash]) -> list[list[BlockHash]]:
        """The pages of consecutive blocks, in runs that are each of use up to their first gap.

        Windows and states are those at the last two blocks' ends. vLLM keeps a prompt's at the last
        end before its last token, which is one of the two.
        """
        runs = [self._hashes_in(block_hashes, id) for id in self.full]
        for id in self.bounded:
            group = self.groups[id]
            count = blocks_for(group.reach or 1, self.block_size) + 1
            newest_first = self._hashes_in(block_hashes[-count:], id)[::-1]
            runs.append(newest_first[:: self._pages_per_block(id) if group.is_recurrent else 1])
        return runs

    def _hashes_in(self, block_hashes: list[BlockHash], id: int) -> list[BlockHash]:
        parts = range(self._pages_per_block(id))
        return [self._hash(block_hash, id, part) for block_hash in block_hashes for part in parts]

    def _pages_per_block(self, id: int) -> int:
        return self.block_size // self.groups[id].page_size

    def _hash(self, block_hash: BlockHash, id: int, part: int) -> BlockHash:
        # The suffix keeps it apart from the hash of a next block with two tokens.
        return hash_block(block_hash + b"page", (id, part)) if len(self.groups) > 1 else block_hash

"""Which of vLLM's blocks holds the page with which hash.

A read pins nothing. vLLM tells us before it reuses a block, so a reader looks a page up, copies
it, and looks it up again.
"""

import threading
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from kvferry.protocol.block_hashes import BlockHash

Location = tuple[int, int]
"""A group, and the id of a block."""


@dataclass(slots=True)
class BlockUse:
    """One of vLLM's blocks, from when it is allocated until it is allocated again."""

    group: int
    block: Any
    serial: int
    hashes: list[BlockHash] = field(default_factory=list)
    is_over: bool = False


class BlockIndex:
    def __init__(self, pool: Any) -> None:
        self.lock = threading.RLock()
        """Both the step loop and the connector's thread add hashes."""
        self._pool = pool
        self._by_hash: dict[BlockHash, tuple[BlockUse, ...]] = {}
        """Requests that compute the same tokens at once each have a block for them."""
        self._by_block: dict[int, BlockUse] = {}
        self._serials = count()

    def watch(self, group: int, block: Any) -> BlockUse:
        """Called in the step loop, for a block that a request holds."""
        if not (use := self._by_block.get(block.block_id)):
            use = self._by_block[block.block_id] = BlockUse(group, block, next(self._serials))
            # vLLM reports the reuse of a block that was unpinned, so it is pinned for a moment.
            self._pool.touch([block])
            self._pool.unpin_blocks([block], self._on_reuse)
        return use

    def add(self, page_hash: BlockHash, use: BlockUse) -> None:
        """A finished step has written what the hash stands for."""
        with self.lock:
            if not use.is_over and page_hash not in use.hashes:
                self._by_hash[page_hash] = (*self._by_hash.get(page_hash, ()), use)
                use.hashes.append(page_hash)

    def locate(self, hashes: list[BlockHash]) -> list[tuple[Location, int]]:
        uses = (found[0] for found in takewhile(bool, map(self._by_hash.get, hashes)) if found)
        return [((use.group, use.block.block_id), use.serial) for use in uses]

    def _on_reuse(self, block: Any) -> None:
        with self.lock:
            use = self._by_block.pop(block.block_id)
            use.is_over = True
            for page_hash in use.hashes:
                if others := tuple(one for one in self._by_hash[page_hash] if one is not use):
                    self._by_hash[page_hash] = others
                else:
                    del self._by_hash[page_hash]

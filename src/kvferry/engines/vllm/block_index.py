"""Which of vLLM's blocks holds which block hash.

Nothing is pinned. vLLM drops a block's hash before it reuses the block, so a reader looks a block
up, copies it, and looks it up again. The step loop writes here, and the connector's thread reads.
"""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from kvferry.protocol.block_hashes import BlockHash


@dataclass(frozen=True, slots=True)
class _Entry:
    block: Any
    hash: object
    serial: int

    @property
    def is_intact(self) -> bool:
        # An equal hash won't do: vLLM gives a block its hash before the step that fills it.
        return self.block.block_hash is self.hash


class BlockIndex:
    def __init__(self) -> None:
        self._entries: dict[BlockHash, _Entry] = {}
        self._hash_of: dict[int, BlockHash] = {}
        self._serials = count()

    def add(self, block_hash: BlockHash, block: Any) -> None:
        """`block` has its hash, and a finished step has filled it."""
        entry = self._entries.get(block_hash)
        if entry and entry.block is block and entry.is_intact:
            return
        former = self._entries.get(former_hash := self._hash_of.get(block.block_id, b""))
        if former and former.block is block:
            del self._entries[former_hash]
        self._hash_of[block.block_id] = block_hash
        self._entries[block_hash] = _Entry(block, block.block_hash, next(self._serials))

    def locate(self, hashes: list[BlockHash]) -> list[tuple[int, int]]:
        entries = takewhile(lambda e: e and e.is_intact, map(self._entries.get, hashes))
        return [(entry.block.block_id, entry.serial) for entry in entries if entry]

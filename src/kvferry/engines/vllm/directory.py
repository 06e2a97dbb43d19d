"""Which of vLLM's blocks holds which key.

Nothing is pinned. vLLM drops a block's hash before it reuses the block, so a reader looks a block
up, copies it, and looks it up again. The step loop writes here, and the connector's thread reads.
"""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from kvferry.protocol.keys import Key


@dataclass(frozen=True, slots=True)
class _Entry:
    block: Any
    hash: object
    serial: int

    @property
    def is_intact(self) -> bool:
        # An equal hash won't do: vLLM gives a block its hash before the step that fills it.
        return self.block.block_hash is self.hash


class Directory:
    def __init__(self) -> None:
        self._entries: dict[Key, _Entry] = {}
        self._key_of: dict[int, Key] = {}
        self._serials = count()

    def add(self, key: Key, block: Any) -> None:
        """`block` has its hash, and a finished step has filled it."""
        entry = self._entries.get(key)
        if entry and entry.block is block and entry.is_intact:
            return
        former = self._entries.get(former_key := self._key_of.get(block.block_id, b""))
        if former and former.block is block:
            del self._entries[former_key]
        self._key_of[block.block_id] = key
        self._entries[key] = _Entry(block, block.block_hash, next(self._serials))

    def locate(self, keys: list[Key]) -> list[tuple[int, int]]:
        entries = takewhile(lambda e: e and e.is_intact, map(self._entries.get, keys))
        return [(entry.block.block_id, entry.serial) for entry in entries if entry]

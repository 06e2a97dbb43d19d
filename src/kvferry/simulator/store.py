"""The shared KV store in virtual time, and an instance's client of it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from kvferry.config.bounds import NonNegativeFloat, PositiveFloat
from kvferry.kv.store.settings import StoreSettings
from kvferry.protocol.block_hashes import BlockHash
from kvferry.simulator.bandwidth import Copy, DataLink
from kvferry.simulator.network import Node

_BATCH_BLOCKS = 32
"""A live client writes fewer at once, which would only take longer to simulate."""


@dataclass(frozen=True)
class VirtualStoreSettings:
    kv_store_gb: PositiveFloat | None = None
    """The size of a store that the instances share. By default there is none."""

    kv_store_gb_per_s: PositiveFloat = 10.0
    """The store's bandwidth, which all its reads and writes share."""

    kv_store_latency_s: NonNegativeFloat = 0.001
    """How long a call to the store takes, besides its copying."""


class VirtualStore:
    def __init__(self, settings: VirtualStoreSettings, block_bytes: int) -> None:
        self.is_up = True
        """While it is down, loads fail and writes are lost."""
        self.blocks: OrderedDict[BlockHash, bytes] = OrderedDict()
        """The least recently used first. Any may be removed at any time."""
        self.data_link = DataLink(settings.kv_store_gb_per_s)
        self.latency_s = settings.kv_store_latency_s
        self._most_blocks = int((settings.kv_store_gb or 0) * 1e9) // max(1, block_bytes)

    def touch(self, hashes: list[BlockHash]) -> None:
        """The first becomes the most recent, so that a prefix outlasts its tail."""
        for block_hash in filter(self.blocks.__contains__, reversed(hashes)):
            self.blocks.move_to_end(block_hash)

    def read_prefix(self, hashes: list[BlockHash]) -> list[bytes]:
        self.touch(hashes)
        return [self.blocks[found] for found in takewhile(self.blocks.__contains__, hashes)]

    def put(self, blocks: dict[BlockHash, bytes]) -> None:
        self.blocks |= blocks
        while len(self.blocks) > self._most_blocks:
            self.blocks.popitem(last=False)


class VirtualStoreWriter:
    """Writes in the background, so a block that is evicted before its turn is not written."""

    def __init__(
        self,
        store: VirtualStore,
        node: Node[Any],
        read: Callable[[list[BlockHash]], list[bytes]],
        carry: Callable[[int, DataLink, Callable[[], None]], Copy],
    ) -> None:
        self._store = store
        self._node = node
        self._read = read
        self._carry = carry
        self._waiting: list[list[BlockHash]] = []
        self._is_writing = False

    def keep(self, hashes: list[BlockHash]) -> None:
        if len(self._waiting) < StoreSettings.kv_store_queue:
            self._waiting.append(hashes)
        self._begin()

    def _begin(self) -> None:
        if self._waiting and not self._is_writing:
            self._is_writing = True
            self._node.after(self._store.latency_s, self._look_up)

    def _look_up(self) -> None:
        runs, self._waiting = sorted(self._waiting, key=len, reverse=True), []
        offered = list(dict.fromkeys(chain(*runs)))
        self._store.touch(offered)
        self._write(offered, [one for one in offered if one not in self._store.blocks])

    def _write(self, offered: list[BlockHash], lacking: list[BlockHash]) -> None:
        batch: dict[BlockHash, bytes] = {}
        while lacking and not batch and self._store.is_up:
            batch = dict(zip(lacking, self._read(lacking[:_BATCH_BLOCKS]), strict=False))
            del lacking[: len(batch) or 1]

        def put() -> None:
            if self._store.is_up:
                self._store.put(batch)
            self._write(offered, lacking)

        if batch:
            self._carry(len(batch), self._store.data_link, lambda: self._node.call(put))
        else:
            self._store.touch(offered)
            self._is_writing = False
            self._begin()

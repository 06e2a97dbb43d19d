"""An instance's pool, with host memory behind it as one more holder of keyed blocks.

Nothing here touches a byte. The copies that its decisions imply are listed in `swaps`, and must be
made, in that order, before any of their blocks is next read or written.
"""

from collections.abc import Iterable

from kvferry.blocks.pool import BlockPool
from kvferry.protocol.engine import Swap
from kvferry.protocol.keys import Key
from kvferry.protocol.terms import Presence


class DevicePool(BlockPool):
    def __init__(self, total: int, block_size: int, host_blocks: int = 0) -> None:
        super().__init__(total, block_size, self._spill)
        self.host = BlockPool(host_blocks, block_size, lambda _, key: self._note_if_gone(key))
        self.swaps: list[Swap] = []

    def pin_anywhere(self, keys: list[Key]) -> tuple[list[int], list[int]]:
        """The longest prefix of `keys`: its blocks on the device, and then those on the host."""
        on_device = self.pin_prefix(keys)
        return on_device, self.host.pin_prefix(keys[len(on_device) :])

    def swap_out(self, blocks: list[tuple[Key, int]]) -> list[int] | None:
        """Pin a copy of each on the host, or of none if they don't all fit. Returns the copies."""
        host = self.host
        # What is there already comes first, so that making room for the rest can't evict it.
        kept = [twin for key, _ in blocks for twin in host.pin_prefix([key])]
        new = [(key, block) for key, block in blocks if key not in host]
        if len(new) > host.free:
            host.unpin(kept)
            return None
        return kept + [self._copy_out(block, key) for key, block in new]

    def swap_in(self, host_blocks: Iterable[int], blocks: Iterable[int]) -> None:
        pairs = zip(blocks, host_blocks, strict=False)
        self.swaps += [Swap(False, block, host_block) for block, host_block in pairs]

    def _spill(self, block: int, key: Key) -> None:
        if self.host.total:
            kept = self.host.pin_prefix([key])
            self.host.unpin(kept or ([self._copy_out(block, key)] if self.host.free else []))
        self._note_if_gone(key)

    def _copy_out(self, block: int, key: Key) -> int:
        host_block = self.host.seal(self.host.allocate(), key)
        self.swaps.append(Swap(True, block, host_block))
        return host_block

    def _note_if_gone(self, key: Key) -> None:
        if key in self.landmarks and key not in self and key not in self.host:
            del self.landmarks[key]
            self.landmark_changes[key] = Presence.EVICTED

"""An instance's pool, with host memory behind it as one more cache of hashed blocks.

Nothing here touches a byte. The copies that its decisions imply are listed in `swaps`, and must be
made, in that order, before any of their blocks is next read or written. Those of an admission are
large, so they run in the background, with their blocks pinned, while other sequences take steps.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kvferry.engines.step_engine import Swap
from kvferry.instance.blocks.block_pool import BlockPool
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import Presence


class DevicePool(BlockPool):
    def __init__(self, total: int, block_size: int, host_blocks: int = 0) -> None:
        super().__init__(total, block_size, self._spill)
        self.host = BlockPool(
            host_blocks, block_size, lambda _, block_hash, __: self._note_eviction(block_hash)
        )
        self.swaps: list[Swap] = []
        self.background: deque[list[Swap]] = deque()
        """Each admission's swaps, until they are done. They follow the `swaps` listed so far."""
        self.swaps_done = 0
        """How many of those lists are done."""
        self.steps_await = 0
        """No step may begin until this many are."""
        self._admitting: list[Swap] | None = None
        self._incoming: dict[int, int] = {}
        """Blocks that have their hash but not yet their KV, and the `swaps_done` that brings it."""
        self._host_pins: deque[int] = deque()
        """How many host blocks each of `background` holds that nothing else did."""

    @property
    def swaps_begun(self) -> int:
        return self.swaps_done + len(self.background)

    @property
    def swapped_out(self) -> int:
        """The host blocks that sequences hold."""
        return max(0, self.host.held - sum(self._host_pins))

    def is_usable(self, block_hash: BlockHash) -> bool:
        """Only a sequence that is being admitted can wait for a block that is on its way in."""
        block = self._block_of.get(block_hash)
        return block is not None and (self._admitting is not None or block not in self._incoming)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        swaps: list[Swap] = []
        self._admitting = swaps
        yield
        self._admitting = None
        if swaps:
            # Only now, so that where the host is too small, a prefix's start replaces its end.
            held = self.host.held
            self.host.pin(swap.host_block for swap in swaps)
            self._host_pins.append(self.host.held - held)
            self.background.append(swaps)
            incoming = (swap.device_block for swap in swaps if not swap.to_host)
            self._incoming |= dict.fromkeys(incoming, self.swaps_begun)

    def end_background_swaps(self) -> None:
        """The oldest are done."""
        swaps, host = self.background.popleft(), self.host
        self.swaps_done += 1
        self._host_pins.popleft()
        self._incoming = {b: due for b, due in self._incoming.items() if due > self.swaps_done}
        self.unpin([swap.device_block for swap in swaps])
        host.unpin([swap.host_block for swap in reversed(swaps)])
        # The device has these now, so the host's memory is better spent on others.
        host.demote(filter(None, (host.hash_of(s.host_block) for s in swaps if not s.to_host)))

    def seal(self, block: int, block_hash: BlockHash, *, checkpoint: bool = False) -> int:
        if (twin := super().seal(block, block_hash, checkpoint=checkpoint)) != block:
            self.steps_await = max(self.steps_await, self._incoming.get(twin, 0))
        return twin

    def pin_anywhere(self, hashes: list[BlockHash]) -> tuple[list[int], list[int]]:
        """The longest prefix of `hashes`: its blocks on the device, and then those on the host."""
        on_device = self.pin_prefix(hashes)
        return on_device, self.host.pin_prefix(hashes[len(on_device) :])

    def swap_out(self, blocks: list[tuple[BlockHash, int]]) -> list[int] | None:
        """Pin a copy of each on the host, or of none if they don't all fit. Returns the copies."""
        host = self.host
        # What is there already comes first, so that making room for the rest can't evict it.
        kept = [twin for block_hash, _ in blocks for twin in host.pin_prefix([block_hash])]
        new = [(block_hash, block) for block_hash, block in blocks if block_hash not in host]
        if len(new) > host.free:
            host.unpin(kept)
            return None
        return kept + [self._copy_out(block, block_hash) for block_hash, block in new]

    def swap_in(self, host_blocks: Iterable[int], blocks: Iterable[int]) -> None:
        for block, host_block in zip(blocks, host_blocks, strict=False):
            self._add(Swap(False, block, host_block))

    def _spill(self, block: int, block_hash: BlockHash, is_demoted: bool) -> None:
        if self.host.total and not is_demoted:
            kept = self.host.pin_prefix([block_hash])
            self.host.unpin(kept or ([self._copy_out(block, block_hash)] if self.host.free else []))
        self._note_eviction(block_hash)

    def _copy_out(self, block: int, block_hash: BlockHash) -> int:
        host_block = self.host.seal(self.host.allocate(), block_hash)
        self._add(Swap(True, block, host_block))
        return host_block

    def _add(self, swap: Swap) -> None:
        if self._admitting is None:
            self.swaps.append(swap)
        else:
            self.pin([swap.device_block])
            self._admitting.append(swap)

    def _note_eviction(self, block_hash: BlockHash) -> None:
        if block_hash not in self.prefix_checkpoints or block_hash in self:
            return
        if block_hash in self.host:
            self._note_checkpoint(block_hash, Presence.HOST)
        else:
            del self.prefix_checkpoints[block_hash]
            self.checkpoint_changes[block_hash] = Presence.EVICTED

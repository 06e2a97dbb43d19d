"""Where each layer keeps its KV or its state in the pool of blocks.

A block has the shape slot, K or V, head, token, dimension, with one slot for each layer of full
attention. The layers of a sliding window fill the slots of as many blocks as they need. A snapshot
of recurrent state takes its blocks as plain *pages*, each the size of one head of one slot.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvferry.engines.step_engine import Chunk
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.cache_groups import CacheGroup, Recurrent, SlidingWindow

StateName = tuple[str, int]


class StateShape(NamedTuple):
    """One tensor of a recurrent layer's state, for one sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Layers:
    """What a model's layers keep of earlier tokens, by module."""

    heads: int
    kv_heads: int
    head_dim: int
    windows: Mapping[Hashable, int | None]
    """Of the attention layers. Full attention has None."""
    states: Mapping[Hashable, Mapping[StateName, StateShape]]


class KvContext(NamedTuple):
    """The positions that a chunk attends to, counted from the start of the first of `blocks`."""

    blocks: list[int]
    first: int
    end: int


class KvTable(NamedTuple):
    """One of a sequence's lists of blocks, as the layers with a certain window see it."""

    window: int | None
    group: int | None = None
    """None is `Chunk.blocks`."""
    column: int = 0
    """Which block of each of the group's entries."""

    def context(self, chunk: Chunk, block_size: int) -> KvContext:
        first = max(0, chunk.start + 1 - self.window) if self.window else 0
        end = chunk.end + len(chunk.draft)
        low, high = first // block_size, blocks_for(end, block_size)
        if self.group is None:
            blocks = chunk.blocks[low:high]
        else:
            entries = chunk.groups[self.group]
            blocks = [entries[index][self.column] for index in range(low, high)]
        return KvContext(blocks, first - low * block_size, end - low * block_size)


class CacheLayout:
    def __init__(self, layers: Layers, block_size: int, dtype: torch.dtype) -> None:
        self.heads = layers.heads
        # Without full attention, the blocks that every sequence has are the sliding layers'.
        whole = [layer for layer, window in layers.windows.items() if not window]
        whole = whole or list(layers.windows)
        self.block_shape = len(whole), 2, layers.kv_heads, block_size, layers.head_dim
        self.page_bytes = block_size * layers.head_dim * dtype.itemsize
        self.pages_per_block = math.prod(self.block_shape[:3])
        self.groups: tuple[CacheGroup, ...] = ()
        """A recurrent one comes last."""
        self.attention = {one: (KvTable(layers.windows[one]), n) for n, one in enumerate(whole)}
        """Each layer's table, and its slot in those blocks."""
        self.states: dict[Hashable, dict[StateName, tuple[StateShape, slice]]] = {}
        """Each layer's tensors, and their pages in a snapshot."""

        sliding = {one: w for one, w in layers.windows.items() if w and one not in self.attention}
        for window in sorted(set(sliding.values())):
            self._add_window(window, [one for one in sliding if sliding[one] == window])
        if layers.states:
            self._add_states(layers.states)

    def _add_window(self, window: int, layers: list[Hashable]) -> None:
        slots = self.block_shape[0]
        for index, layer in enumerate(layers):
            column, slot = divmod(index, slots)
            self.attention[layer] = KvTable(window, len(self.groups), column), slot
        self.groups += (SlidingWindow(math.ceil(len(layers) / slots), window),)

    def _add_states(self, states: Mapping[Hashable, Mapping[StateName, StateShape]]) -> None:
        pages = 0
        for layer, tensors in states.items():
            self.states[layer] = {}
            for name, tensor in tensors.items():
                first, pages = pages, pages + math.ceil(tensor.size_bytes / self.page_bytes)
                self.states[layer][name] = tensor, slice(first, pages)
        self.groups += (Recurrent(math.ceil(pages / self.pages_per_block)),)

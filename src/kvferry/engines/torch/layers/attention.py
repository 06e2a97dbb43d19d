"""Paged attention over a mixed batch, for the layers that share one table of blocks."""

import torch
from torch import Tensor

from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.layers.inplace import InPlaceAttention
from kvferry.engines.torch.layers.layout import KvTable
from kvferry.engines.torch.layers.prefill import PrefillAttention
from kvferry.engines.torch.layers.scoring import Scoring
from kvferry.engines.torch.layers.tiled import TiledAttention


class PagedAttention:
    def __init__(
        self,
        kv: Tensor,
        heads: int,
        table: KvTable,
        chunks: list[Chunk],
        singles: int,
        for_gpu: bool,
    ) -> None:
        """The chunks are in the order of their rows, and the first `singles` have one token."""
        self._kv, size = kv, kv.shape[4]
        contexts = [table.context(chunk, size) for chunk in chunks]
        self._parts: list[tuple[slice, InPlaceAttention | TiledAttention | PrefillAttention]] = []
        if singles:
            in_place = InPlaceAttention.works_for(kv) and not for_gpu
            kind = InPlaceAttention if in_place else TiledAttention
            self._parts.append((slice(singles), kind(kv, heads, contexts[:singles])))
        writes: list[tuple[int, int, int]] = []
        end_row = 0
        for index, (chunk, context) in enumerate(zip(chunks, contexts, strict=True)):
            end = chunk.end + len(chunk.draft)
            rows = slice(end_row, end_row + end - chunk.start)
            end_row = rows.stop
            if index >= singles:
                self._parts.append((rows, PrefillAttention(kv, context, table.window, for_gpu)))
            unwritten = end - max(chunk.start, chunk.filled if table.group is None else 0)
            for place in range(context.end - unwritten, context.end):
                row = end_row - context.end + place
                writes.append((row, context.blocks[place // size], place % size))
        columns = torch.tensor(writes, dtype=torch.long, device=kv.device).view(-1, 3)
        self._rows, self._blocks, self._offsets = columns.unbind(1)
        self._writes_all = len(writes) == end_row

    def attend(self, slot: int, queries: Tensor, new_kv: Tensor, scoring: Scoring) -> Tensor:
        """Store the new keys and values, then let each chunk attend to its own sequence.

        The first dimension of each tensor is the row.
        """
        written = new_kv if self._writes_all else new_kv[self._rows]
        self._kv[:, slot][self._blocks, :, :, self._offsets] = written
        return torch.cat([part.attend(slot, queries[rows], scoring) for rows, part in self._parts])

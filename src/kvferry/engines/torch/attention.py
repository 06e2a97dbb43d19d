"""Paged attention over a mixed batch that is packed into one row."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.inplace import InPlaceAttention
from kvferry.protocol.block_hashes import blocks_for

ATTENTION = "kvferry_paged"


@dataclass
class _Span:
    """One chunk's place in the packed row, and the blocks that it attends to."""

    rows: slice
    start: int
    end: int
    pages: Tensor
    """Its keys and values in the first layer, as indices of pages: one head of one block."""
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(
        self, first: int, window: int | None, copies: int, dtype: torch.dtype
    ) -> Tensor | None:
        if self.end - self.start == 1:
            return None
        if window not in self.masks:
            device = self.pages.device
            queries = torch.arange(self.start, self.end, device=device)
            distance = queries[:, None] - torch.arange(first, self.end, device=device)
            is_seen = (distance >= 0) & (distance < (window or self.end))
            self.masks[window] = is_seen.to(dtype).log().repeat(copies, 1)
        return self.masks[window]


class PagedBatch:
    """What every layer needs to know about a step, worked out once."""

    def __init__(self, batch: list[Chunk], kv: Tensor, heads: int) -> None:
        _, layers, _, kv_heads, size, dim = kv.shape
        self._kv = kv
        self._heads = heads
        self._pages = kv.view(-1, size, dim)
        self._pages_per_layer = 2 * kv_heads

        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=kv.device)

        # Single tokens go first in the row, so that they can attend together.
        is_single = [InPlaceAttention.works_for(kv) and len(chunk.inputs) == 1 for chunk in batch]
        self._singles = list(compress(batch, is_single))
        self._in_place: dict[int | None, InPlaceAttention] = {}
        self._spans: list[_Span] = []
        page_in_layer = torch.arange(self._pages_per_layer, device=kv.device)[:, None]
        tokens: list[int] = []
        places: list[tuple[int, int]] = []
        last_rows = [0] * len(batch)
        for index in sorted(range(len(batch)), key=lambda index: not is_single[index]):
            chunk, row = batch[index], len(tokens)
            tokens += chunk.inputs
            end, last_rows[index] = chunk.end + len(chunk.draft), len(tokens) - 1
            places += [(p, chunk.blocks[p // size]) for p in range(chunk.start, end)]
            if not is_single[index]:
                blocks = tensor(chunk.blocks[: blocks_for(end, size)])
                pages = (blocks * layers * self._pages_per_layer + page_in_layer).flatten()
                self._spans.append(_Span(slice(row, len(tokens)), chunk.start, end, pages))
        self.tokens = tensor(tokens)
        self.positions = tensor([position for position, _ in places])
        self._blocks = tensor([block for _, block in places])
        self._offsets = self.positions % size
        self.sampling_rows = tensor(
            [
                row
                for chunk, last in zip(batch, last_rows, strict=True)
                if chunk.samples
                for row in range(last - len(chunk.draft), last + 1)
            ]
        )

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Store the new keys and values, then let each chunk attend to its own sequence."""
        new = torch.cat((key, value)).permute(2, 0, 1, 3)
        self._kv[:, layer][self._blocks, :, :, self._offsets] = new
        outputs = [self._gathering(span, layer, query, scale, window) for span in self._spans]
        if self._singles:
            queries = query[0, :, : len(self._singles)].transpose(0, 1)
            outputs.insert(0, self._in_place_for(window).attend(layer, queries, scale))
        return torch.cat(outputs)[None]

    def _in_place_for(self, window: int | None) -> InPlaceAttention:
        if window not in self._in_place:
            contexts = [(c.blocks, _first_seen(c.start, window), c.end) for c in self._singles]
            self._in_place[window] = InPlaceAttention(self._kv, self._heads, contexts)
        return self._in_place[window]

    def _gathering(
        self, span: _Span, layer: int, query: Tensor, scale: float, window: int | None
    ) -> Tensor:
        kv_heads, dim = self._pages_per_layer // 2, query.shape[-1]
        first = _first_seen(span.start, window)
        gathered = self._pages[layer * self._pages_per_layer :].index_select(0, span.pages)
        keys, values = gathered.view(2, 1, kv_heads, -1, dim)[..., first : span.end, :]
        queries = query[:, :, span.rows]
        # Heads that share their keys go as rows of one head, which reads the keys once.
        grouped = queries.reshape(1, kv_heads, -1, dim)
        mask = span.mask(first, window, self._heads // kv_heads, query.dtype)
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(queries.shape)[0].transpose(0, 1)


def _first_seen(position: int, window: int | None) -> int:
    return max(0, position + 1 - window) if window else 0


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged_batch: PagedBatch,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return paged_batch.attend(module.layer_idx, query, key, value, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _paged_attention)

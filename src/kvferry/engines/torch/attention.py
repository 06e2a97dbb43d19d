"""Paged attention over a mixed batch that is packed into one row."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kvferry.protocol.engine import Chunk
from kvferry.protocol.keys import blocks_for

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

    def mask(self, first: int, window: int | None) -> Tensor:
        if window not in self.masks:
            device = self.pages.device
            queries = torch.arange(self.start, self.end, device=device)
            distance = queries[:, None] - torch.arange(first, self.end, device=device)
            self.masks[window] = (distance >= 0) & (distance < (window or self.end))
        return self.masks[window]


class PagedBatch:
    """What every layer needs to know about a step, worked out once."""

    def __init__(self, batch: list[Chunk], kv: Tensor) -> None:
        _, layers, _, heads, size, dim = kv.shape
        self._kv = kv
        self._pages = kv.view(-1, size, dim)
        self._pages_per_layer = 2 * heads

        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=kv.device)

        places = [(chunk, p) for chunk in batch for p in range(chunk.start, chunk.end)]
        self.tokens = tensor([chunk.tokens[p] for chunk, p in places])
        self.positions = tensor([p for _, p in places])
        self._blocks = tensor([chunk.blocks[p // size] for chunk, p in places])
        self._offsets = self.positions % size

        self._spans: list[_Span] = []
        page_in_layer = torch.arange(self._pages_per_layer, device=kv.device)[:, None]
        row, sampling_rows = 0, []
        for chunk in batch:
            blocks = tensor(chunk.blocks[: blocks_for(chunk.end, size)])
            pages = (blocks * layers * self._pages_per_layer + page_in_layer).flatten()
            rows = slice(row, row := row + chunk.end - chunk.start)
            self._spans.append(_Span(rows, chunk.start, chunk.end, pages))
            if chunk.samples:
                sampling_rows.append(row - 1)
        self.sampling_rows = tensor(sampling_rows)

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
        _, heads, _, dim = key.shape
        new = torch.cat((key, value)).permute(2, 0, 1, 3)
        self._kv[:, layer][self._blocks, :, :, self._offsets] = new
        pages = self._pages[layer * self._pages_per_layer :]
        outputs = []
        for span in self._spans:
            first = max(0, span.start + 1 - window) if window else 0
            gathered = pages.index_select(0, span.pages).view(2, 1, heads, -1, dim)
            keys, values = gathered[..., first : span.end, :]
            queries = query[:, :, span.rows]
            if span.end - span.start == 1:
                # Heads that share their keys go as rows of one head, which reads the keys once.
                grouped = queries.reshape(1, heads, -1, dim)
                output = scaled_dot_product_attention(grouped, keys, values, scale=scale)
            else:
                # Not `enable_gqa`: with a mask, that may take a kernel that keeps all the scores.
                sharers = query.shape[1] // heads
                keys, values = (t.repeat_interleave(sharers, dim=1) for t in (keys, values))
                mask = span.mask(first, window)
                output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            outputs.append(output.reshape(queries.shape))
        return torch.cat(outputs, dim=2).transpose(1, 2)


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

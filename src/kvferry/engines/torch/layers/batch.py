"""A mixed batch that is packed into one row, and the hooks by which a model's layers reach it."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.layers.attention import PagedAttention
from kvferry.engines.torch.layers.layout import CacheLayout
from kvferry.engines.torch.layers.recurrent import Snapshots, recurrent_layers
from kvferry.engines.torch.layers.scoring import Scoring

ATTENTION = "kvferry_paged"


class UnsupportedLayerError(Exception):
    """Says what the model does that the engine would get wrong."""


class PagedBatch:
    """What every layer needs to know about a step, worked out once."""

    def __init__(self, batch: list[Chunk], kv: Tensor, layout: CacheLayout, for_gpu: bool) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=kv.device)

        # Tokens that continue a sequence alone go first in the row, and are computed together.
        inputs = [chunk.inputs for chunk in batch]
        is_single = [len(own) == 1 and c.start > 0 for own, c in zip(inputs, batch, strict=True)]
        order = sorted(range(len(batch)), key=lambda index: not is_single[index])
        chunks, singles = [batch[index] for index in order], sum(is_single)
        ends = dict(zip(order, accumulate(len(inputs[index]) for index in order), strict=True))
        self.chunks = chunks
        self.tokens = tensor([token for index in order for token in inputs[index]])
        self.positions = tensor([p for c in chunks for p in range(c.start, c.end + len(c.draft))])
        self.sampling_rows = tensor(
            [
                row
                for index, chunk in enumerate(batch)
                if chunk.samples
                for row in range(ends[index] - 1 - len(chunk.draft), ends[index])
            ]
        )

        self._layout = layout
        self._attention = {
            table: PagedAttention(kv, layout.heads, table, chunks, singles, for_gpu)
            for table in {table for table, _ in layout.attention.values()}
        }
        runs = [chunks[:singles], *([chunk] for chunk in chunks[singles:])]
        self._snapshots = [
            (sum(chunk.end - chunk.start for chunk in run), Snapshots(kv, layout, run))
            for run in runs
            if run and layout.states
        ]

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        table, slot = self._layout.attention[layer]
        scoring = Scoring(scaling or query.shape[-1] ** -0.5, softcap, s_aux)
        new_kv = torch.cat((key, value)).permute(2, 0, 1, 3)
        return self._attention[table].attend(slot, query[0].transpose(0, 1), new_kv, scoring)[None]

    def recur(
        self, layer: Any, forward: Callable[..., Any], hidden_states: Tensor, **_: Any
    ) -> Tensor:
        parts = hidden_states[0].split([rows for rows, _ in self._snapshots])
        outputs = [
            snapshots.run(forward, self._layout.states[layer], rows)
            for rows, (_, snapshots) in zip(parts, self._snapshots, strict=True)
        ]
        return torch.cat(outputs)[None]


def hook_recurrent_layers(network: torch.nn.Module) -> None:
    """transformers has an interface for attention, but none for these."""
    for layer in recurrent_layers(network):
        layer.forward = partial(_recur, layer, layer.forward)


def _recur(layer: Any, *args: Any, **keywords: Any) -> Tensor:
    return _batch(layer, keywords).recur(layer, *args, **keywords)


def _attend(layer: Any, *args: Any, **keywords: Any) -> tuple[Tensor, None]:
    return _batch(layer, keywords).attend(layer, *args, **keywords), None


def _batch(layer: Any, keywords: dict[str, Any]) -> PagedBatch:
    batch: PagedBatch | None = keywords.get("paged_batch")
    if batch is None:
        raise UnsupportedLayerError(f"it doesn't pass keywords on to {type(layer).__name__}")
    return batch


AttentionInterface.register(ATTENTION, _attend)

"""Attention for the single tokens of a whole batch, in a fixed number of operators.

Contexts are cut into tiles of one length, so that no sequence is padded to the longest. All tiles
are scored in one product, and the softmax is then summed over each sequence's run of tiles.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from kvferry.engines.torch.layers.layout import KvContext
from kvferry.engines.torch.layers.scoring import Scoring, product

_TILE_TOKENS = 64
_GATHERED_BYTES = 1 << 30
"""Of one layer's keys. Sequences can share blocks, so the pool's size doesn't bound this."""


class TiledAttention:
    def __init__(self, kv: Tensor, heads: int, contexts: list[KvContext]) -> None:
        most_tokens = _GATHERED_BYTES // (kv.shape[2] * kv.shape[4] * kv.itemsize)
        self._passes = [(rows, _Tiles(kv, contexts[rows])) for rows in _runs(contexts, most_tokens)]

    def attend(self, slot: int, queries: Tensor, scoring: Scoring) -> Tensor:
        """Queries and outputs have the shape token, head, dimension."""
        return torch.cat([one.attend(slot, queries[rows], scoring) for rows, one in self._passes])


def _runs(contexts: list[KvContext], most_tokens: int) -> Iterator[slice]:
    start, tokens = 0, 0
    for index, (_, first, end) in enumerate(contexts):
        if tokens and tokens + end - first > most_tokens:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += end - first
    yield slice(start, len(contexts))


class _Tiles:
    def __init__(self, kv: Tensor, contexts: list[KvContext]) -> None:
        _, slots, _, self._kv_heads, size, dim = kv.shape
        self._vectors = kv.view(-1, dim)
        self._to_values = self._kv_heads * size

        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(kv.device)

        counts, firsts, ends = np.array([(len(c.blocks), c.first, c.end) for c in contexts]).T
        blocks = tensor(np.fromiter(chain.from_iterable(c.blocks for c in contexts), np.int64))
        bases = (counts.cumsum() - counts) * size  # as if all the contexts were one sequence
        tiles = -((firsts - ends) // _TILE_TOKENS)
        offsets = np.concatenate(([0], tiles.cumsum()))
        owners = np.arange(len(contexts)).repeat(tiles)
        starts = (bases + firsts)[owners] + (
            np.arange(len(owners)) - offsets[owners]
        ) * _TILE_TOKENS
        self._owners, self._offsets = tensor(owners), tensor(offsets)

        places = tensor(starts)[:, None] + torch.arange(_TILE_TOKENS, device=kv.device)
        lasts = tensor((bases + ends - 1)[owners])[:, None]
        self._is_padding = (places > lasts)[:, None]
        # Padding repeats the last token, as unwritten memory may be NaN, and 0 times NaN is NaN.
        places = places.minimum(lasts)
        of_token = blocks[places // size] * (slots * 2 * self._to_values) + places % size
        of_head = torch.arange(self._kv_heads, device=kv.device)[:, None] * size
        self._seen = (of_token[:, None] + of_head).flatten()

    def attend(self, slot: int, queries: Tensor, scoring: Scoring) -> Tensor:
        _, heads, dim = queries.shape
        # Heads that share their keys go as rows of one head, which reads the keys once.
        grouped = len(self._owners) * self._kv_heads, heads // self._kv_heads, -1
        queries_by_tile = queries.index_select(0, self._owners).view(grouped)
        products = product(queries_by_tile, self._gather(2 * slot).mT)
        scores = scoring.scores(products).view(-1, heads, _TILE_TOKENS)
        scores.masked_fill_(self._is_padding, -torch.inf)
        best = self._by_sequence(scores.amax(2, keepdim=True), "max")
        weights = scores.sub_(best.index_select(0, self._owners)).exp_()
        total = self._by_sequence(weights.sum(2, keepdim=True), "sum")
        sums = product(weights.to(queries.dtype).view(grouped), self._gather(2 * slot + 1))
        output = self._by_sequence(sums.view(-1, heads, dim), "sum")
        return output.div_(scoring.divisor(total, best)).to(queries.dtype)

    def _gather(self, half_slot: int) -> Tensor:
        gathered = self._vectors[half_slot * self._to_values :].index_select(0, self._seen)
        return gathered.view(-1, _TILE_TOKENS, gathered.shape[1])

    def _by_sequence(self, tiles: Tensor, reduce: str) -> Tensor:
        # Checking the offsets would wait for the device.
        return torch.segment_reduce(tiles, reduce, offsets=self._offsets, unsafe=True)

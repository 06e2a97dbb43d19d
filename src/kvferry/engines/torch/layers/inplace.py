"""Attention for single tokens that reads keys and values where they lie, without gathering them.

The pool is taken as a matrix with a row for each key and each value. Scores are a product that is
sampled at a sequence's keys, and the output is a weighted bag of its values. Torch has fast
kernels for both on a CPU, in float32 only.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kvferry.engines.torch.layers.layout import KvContext
from kvferry.engines.torch.layers.scoring import Scoring

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class InPlaceAttention:
    @staticmethod
    def works_for(kv: Tensor) -> bool:
        return kv.device.type == "cpu" and kv.dtype == torch.float32

    def __init__(self, kv: Tensor, heads: int, contexts: list[KvContext]) -> None:
        _, slots, _, kv_heads, size, dim = kv.shape
        self._vectors = kv.view(-1, dim)
        self._to_values = kv_heads * size
        self._per_slot = 2 * self._to_values
        self._reach = len(self._vectors) - slots * self._per_slot + self._to_values

        of_head = (torch.arange(heads) // (heads // kv_heads) * size)[:, None]
        seen = []
        for blocks, first, end in contexts:
            starts = torch.tensor(blocks) * (slots * self._per_slot)
            of_token = (starts[:, None] + torch.arange(size)).flatten()[first:end]
            seen.append((of_head + of_token).flatten())
        self._seen = torch.cat(seen)
        lengths = torch.tensor([end - first for _, first, end in contexts]).repeat_interleave(heads)
        self._offsets = torch.cat((torch.zeros(1, dtype=torch.long), lengths.cumsum(0)))
        self._shapes = [(heads, end - first) for _, first, end in contexts]
        self._pattern = torch.sparse_csr_tensor(
            self._offsets,
            self._seen,
            torch.zeros(len(self._seen)),
            (len(lengths), self._reach),
            check_invariants=False,  # Its columns aren't sorted, which these kernels don't mind.
        )

    def attend(self, slot: int, queries: Tensor, scoring: Scoring) -> Tensor:
        """Queries and outputs have the shape token, head, dimension."""
        keys = self._vectors[slot * self._per_slot :]
        values = keys[self._to_values :]
        products = torch.sparse.sampled_addmm(
            self._pattern, queries.flatten(0, 1), keys[: self._reach].T, beta=0
        ).values()
        parts = scoring.scores(products).split([heads * length for heads, length in self._shapes])
        weights = [_softmax(p.view(s), scoring) for p, s in zip(parts, self._shapes, strict=True)]
        output = embedding_bag(
            self._seen,
            values,
            self._offsets,
            mode="sum",
            per_sample_weights=torch.cat(weights),
            include_last_offset=True,
        )
        return output.view(queries.shape)


def _softmax(scores: Tensor, scoring: Scoring) -> Tensor:
    if scoring.sinks is None:
        return scores.softmax(1).flatten()
    return torch.cat((scores, scoring.sinks[:, None]), 1).softmax(1)[:, :-1].flatten()

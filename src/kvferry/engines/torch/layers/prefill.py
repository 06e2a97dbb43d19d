"""Attention for one chunk, in memory that doesn't grow with the chunk times its context."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvferry.engines.torch.layers.layout import KvContext
from kvferry.engines.torch.layers.scoring import Scoring, product

_MOST_SCORES = 1 << 25
"""The most elements in a mask, or in the scores that exist at one time."""


class PrefillAttention:
    def __init__(self, kv: Tensor, context: KvContext, window: int | None, for_gpu: bool) -> None:
        _, slots, _, self._kv_heads, size, dim = kv.shape
        self._context, self._window, self._for_gpu = context, window, for_gpu
        self._pages = kv.view(-1, size, dim)
        blocks = torch.tensor(context.blocks, device=kv.device)
        in_slot = torch.arange(2 * self._kv_heads, device=kv.device)[:, None]
        self._seen = (blocks * (slots * 2 * self._kv_heads) + in_slot).flatten()
        self._mask: Tensor | None = None

    def attend(self, slot: int, queries: Tensor, scoring: Scoring) -> Tensor:
        """Queries and outputs have the shape token, head, dimension."""
        (tokens, heads, dim), (_, first, end) = queries.shape, self._context
        gathered = self._pages[slot * 2 * self._kv_heads :].index_select(0, self._seen)
        keys, values = gathered.view(2, self._kv_heads, -1, dim)[:, :, first:end]
        grouped = queries.transpose(0, 1).unflatten(0, (self._kv_heads, -1))
        sees_all = not self._window or end - first <= self._window
        if scoring.is_plain and sees_all and self._for_gpu:
            output = _causal(grouped, keys, values, scoring.scale)
        elif scoring.is_plain and heads // self._kv_heads * tokens * (end - first) <= _MOST_SCORES:
            output = self._masked(grouped, keys, values, scoring.scale)
        else:
            output = self._piecewise(grouped, keys, values, scoring)
        return output.reshape(heads, tokens, dim).transpose(0, 1)

    def _masked(self, grouped: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        _, copies, tokens, _ = grouped.shape
        if self._mask is None:
            is_seen = self._is_seen(tokens, 0, keys.shape[1])
            self._mask = is_seen.to(keys.dtype).log().repeat(copies, 1)
        # Heads that share their keys go as rows of one head, which reads the keys once.
        rows = grouped.flatten(1, 2)[None]
        return scaled_dot_product_attention(rows, keys[None], values[None], self._mask, scale=scale)

    def _piecewise(self, grouped: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Takes the keys a run at a time, and rescales the sums whenever the best score rises."""
        tokens, rows = grouped.shape[2], grouped.flatten(1, 2)
        output = torch.zeros_like(grouped.flatten(0, 1), dtype=torch.float32)
        total = torch.zeros_like(output[..., :1])
        best = torch.full_like(total, torch.finfo(torch.float32).min)
        length = max(1, _MOST_SCORES // total.numel())
        for low in range(0, keys.shape[1], length):
            high = min(low + length, keys.shape[1])
            scores = scoring.scores(product(rows, keys[:, low:high].mT)).view(*total.shape[:2], -1)
            scores.masked_fill_(~self._is_seen(tokens, low, high), -torch.inf)
            before, best = best, best.maximum(scores.amax(2, keepdim=True))
            weights, decay = scores.sub_(best).exp_(), (before - best).exp_()
            total = total * decay + weights.sum(2, keepdim=True)
            sums = product(weights.to(keys.dtype).view(*rows.shape[:2], -1), values[:, low:high])
            output = output * decay + sums.view(output.shape)
        return (output / scoring.divisor(total[..., 0], best[..., 0])[..., None]).to(keys.dtype)

    def _is_seen(self, tokens: int, low: int, high: int) -> Tensor:
        """For each query, whether it sees each of the keys from `low` to `high`."""
        device, length = self._pages.device, self._context.end - self._context.first
        queries = torch.arange(length - tokens, length, device=device)[:, None]
        keys = torch.arange(low, high, device=device)
        return (keys <= queries) & (keys > queries - (self._window or length))


def _causal(grouped: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """CUDA's fused kernels take this mask as a flag. On a CPU, torch would build it."""
    from torch.nn.attention.bias import causal_lower_right  # It imports torch's whole compiler.

    mask = causal_lower_right(0, 0)  # It allocates an unused tensor of the size that it is given.
    mask.seq_len_q, mask.seq_len_kv = grouped.shape[2], keys.shape[1]
    # Not `enable_gqa`, which the kernel for float32 lacks.
    keys, values = (one[:, None].expand(-1, grouped.shape[1], -1, -1) for one in (keys, values))
    return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)

"""How an attention layer turns products of queries and keys into weights."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""

    @property
    def is_plain(self) -> bool:
        return not self.softcap and self.sinks is None

    def scores(self, products: Tensor) -> Tensor:
        """Overwrites `products`."""
        if self.softcap:
            return products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return products.mul_(self.scale)

    def divisor(self, total: Tensor, best: Tensor) -> Tensor:
        """Of the softmax, from the sum of `exp(score - best)`. Both end in head, row."""
        return total if self.sinks is None else total + (self.sinks.float()[:, None] - best).exp()


def product(left: Tensor, right: Tensor) -> Tensor:
    """A batch of matrix products in float32, since 16 bits are too coarse for scores."""
    if left.is_cuda and left.itemsize == 2 and torch.cuda.get_device_capability(left.device)[0] > 7:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())

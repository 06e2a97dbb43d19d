"""The ways to multiply rows by a weight that is stored by column.

All of them read the weight where it lies. Libraries can pack a weight for more speed, but processes
couldn't share the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

Multiply = Callable[[Tensor, Tensor], Tensor]
"""Takes a matrix of rows and a weight, as `linear` does."""

_SHORT_BAG = 32
"""So many columns are read side by side, which a CPU's prefetcher can still follow."""
_WIDENED_VALUES = 1 << 20
"""So much of a 16-bit weight is converted at once, which stays in a CPU's cache."""


@dataclass(frozen=True)
class Kernel:
    multiply: Multiply
    most_rows: int | None = None

    def takes(self, rows: int) -> bool:
        return self.most_rows is None or rows <= self.most_rows


def working_kernels(dtype: torch.dtype) -> dict[str, Kernel]:
    """By name. The first takes any number of rows, and is the default."""
    kernels = {"onednn": Kernel(_onednn)}
    if dtype != torch.float32:
        kernels["widened"] = Kernel(_widened)
    else:
        kernels["torch"] = Kernel(linear)
    kernels["long bags"] = Kernel(partial(_bags, False), most_rows=1)
    kernels["short bags"] = Kernel(partial(_bags, True), most_rows=4)
    return {name: kernel for name, kernel in kernels.items() if _works(kernel, dtype)}


def _works(kernel: Kernel, dtype: torch.dtype) -> bool:
    """oneDNN's operator is private to torch, and has 16-bit types only on some CPUs."""
    weight = torch.arange(6, dtype=dtype).view(2, 3).T
    row = torch.tensor([[1, 2]], dtype=dtype)
    try:
        return kernel.multiply(row, weight).equal(linear(row, weight))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return output


def _widened(rows: Tensor, weight: Tensor) -> Tensor:
    """Computes in float32, for a CPU that has no 16-bit arithmetic."""
    wide_rows, parts = rows.float(), weight.split(max(1, _WIDENED_VALUES // weight.shape[1]))
    return torch.cat([linear(wide_rows, part.float()) for part in parts], 1).to(rows.dtype)


def _bags(are_short: bool, rows: Tensor, weight: Tensor) -> Tensor:
    """Adds up weighted columns. A few rows are bound by memory, which this often reads fastest."""
    count, inputs = rows.shape
    bags = max(1, inputs // _SHORT_BAG) if are_short else torch.get_num_threads()
    order, columns, offsets = _bag_indices(count, inputs, bags)
    factors = rows.flatten() if count == 1 else rows.take(order)
    # The operator itself, since the checks in `functional` take as long as a small layer.
    sums = torch.embedding_bag(weight.T, columns, offsets, False, 0, False, factors)[0]
    return sums if bags == 1 else sums.view(bags, count, -1).sum(0)


@cache
def _bag_indices(count: int, inputs: int, bags: int) -> tuple[Tensor, Tensor, Tensor]:
    """Every row takes a bag of columns before any takes the next, so memory is read once."""
    bag_of_value = torch.arange(inputs) * bags // inputs * count + torch.arange(count)[:, None]
    in_order, order = bag_of_value.flatten().sort(stable=True)
    return order, order % inputs, torch.searchsorted(in_order, torch.arange(bags * count))

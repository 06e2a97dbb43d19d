"""Lays out a network's linear layers for the kernels, and makes them call those."""

from bisect import bisect_left
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import linear

from kvferry.engines.torch.linear.kernels import Multiply, working_kernels
from kvferry.engines.torch.linear.timing import ROW_COUNTS, choose_kernels

LAYOUT = "linear weights by column"


def lay_out(network: torch.nn.Module) -> None:
    for layer in _layers(network):
        layer.weight = torch.nn.Parameter(layer.weight.T.contiguous().T, requires_grad=False)


def speed_up(network: torch.nn.Module) -> None:
    alike = defaultdict[tuple[torch.dtype, torch.Size], list[torch.nn.Linear]](list)
    for layer in _layers(network):
        alike[layer.weight.dtype, layer.weight.shape].append(layer)
    for (dtype, _), layers in alike.items():
        kernels = working_kernels(dtype)
        choices = choose_kernels(kernels, [layer.weight for layer in layers])
        by_rows = [kernels[name].multiply for name in choices]
        for layer in layers:
            layer.forward = _Forward(layer, by_rows)  # type: ignore[assignment, method-assign]


def _layers(network: torch.nn.Module) -> list[torch.nn.Linear]:
    return [module for module in network.modules() if type(module) is torch.nn.Linear]


class _Forward:
    def __init__(self, layer: torch.nn.Linear, by_rows: list[Multiply]) -> None:
        self._weight, self._bias, self._by_rows = layer.weight, layer.bias, by_rows

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():  # In a step that only prefills, no row needs logits.
            return linear(inputs, self._weight, self._bias)
        *leading, width = inputs.shape
        rows = inputs.reshape(-1, width)
        multiply = self._by_rows[bisect_left(ROW_COUNTS, rows.shape[0], hi=len(ROW_COUNTS) - 1)]
        output = multiply(rows, self._weight).view(*leading, -1)
        return output if self._bias is None else output + self._bias

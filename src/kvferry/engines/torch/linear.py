"""Faster float32 linear layers on a CPU.

oneDNN's own packed weights would be faster still, but processes couldn't share them.
"""

import logging

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

log = logging.getLogger(__name__)

LAYOUT = "float32 linear weights by column"


def lay_out(network: torch.nn.Module) -> None:
    for layer in _layers(network):
        layer.weight = torch.nn.Parameter(layer.weight.T.contiguous().T, requires_grad=False)


def speed_up(network: torch.nn.Module) -> None:
    """oneDNN's operator is private to torch, so it is tried out first."""
    weight, bias, rows = torch.arange(6.0).view(2, 3).T, torch.ones(3), torch.eye(2)
    try:
        works = _batched(rows, weight, bias).equal(linear(rows, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        works = False
    if not works:
        log.info("This torch has no oneDNN linear layers, so steps will be slower")
        return
    for layer in _layers(network):
        layer.forward = _Forward(layer)  # type: ignore[assignment, method-assign]


def _layers(network: torch.nn.Module) -> list[torch.nn.Linear]:
    layers = (module for module in network.modules() if type(module) is torch.nn.Linear)
    return [layer for layer in layers if layer.weight.dtype == torch.float32]


class _Forward:
    def __init__(self, layer: torch.nn.Linear) -> None:
        self._weight, self._columns, self._bias = layer.weight, layer.weight.T, layer.bias
        self._inputs = torch.arange(layer.in_features)
        threads = torch.get_num_threads()
        self._shares = torch.arange(threads) * layer.in_features // threads

    def __call__(self, rows: Tensor) -> Tensor:
        if not rows.numel():  # In a step that only prefills, no row needs logits.
            return linear(rows, self._weight, self._bias)
        if rows.numel() > self._inputs.numel():
            return _batched(rows, self._weight, self._bias)
        # One row is bound by memory, which this kernel reads fastest. Each thread gets a bag.
        sums = embedding_bag(
            self._inputs, self._columns, self._shares, mode="sum", per_sample_weights=rows.flatten()
        )
        output = sums.sum(0).view(*rows.shape[:-1], -1)
        return output if self._bias is None else output + self._bias


def _batched(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return output

"""Faster linear layers on a CPU, through oneDNN, with the weights left where they are mapped."""

import logging
from functools import partial

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def speed_up(network: torch.nn.Module) -> None:
    """The operator is private to torch, so it is tried out first."""
    try:
        works = _linear(torch.eye(2), torch.ones(2), torch.eye(2)).tolist() == [[2, 1], [1, 2]]
    except (AttributeError, RuntimeError, TypeError):
        works = False
    if not works:
        log.info("This torch has no oneDNN linear layers, so batches will be slower")
        return
    for module in network.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.float32:
            module.forward = partial(_linear, module.weight, module.bias)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    if not rows.numel():  # In a step that only prefills, no row needs logits.
        return torch.nn.functional.linear(rows, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return output

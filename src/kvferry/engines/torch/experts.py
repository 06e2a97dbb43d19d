"""Expert parallelism: a rank keeps its share of each layer's experts, and computes them for all."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.integrations import moe

from kvferry.engines.step_engine import Rank
from kvferry.engines.torch.exchange import ExpertExchange
from kvferry.engines.torch.support import empty_network
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)


def check_experts(name: str, config: Any, ranks: int = 1) -> None:
    text = config.get_text_config()
    count = getattr(text, "num_local_experts", 0) or getattr(text, "num_experts", 0)
    if not count:
        raise UsageError(f"--enable-expert-parallel needs a model with experts; {name} has none.")
    if count < ranks:
        raise UsageError(f"--unit-size is {ranks}, and {name} has only {count} experts to share.")
    layers = [
        one for one in empty_network(config, torch.float32).modules() if hasattr(one, "experts")
    ]
    if not layers or not all(_is_plain(layer.experts) for layer in layers):
        raise UsageError(
            f"--enable-expert-parallel can't split the experts of {name}, "
            "which aren't plain gated MLPs."
        )


def _is_plain(experts: Any) -> bool:
    """Whether `SharedExperts` computes the same as they do."""
    names = {name for name, _ in experts.named_parameters()}
    return (
        names == {"gate_up_proj", "down_proj"}
        and getattr(type(experts), "_apply_gate", None) is moe._default_apply_gate
        and experts.is_concatenated
        and not (experts.is_transposed or experts.has_post_expert_norm)
    )


def share_experts(network: Any, rank: Rank) -> ExpertExchange:
    """Returns once all ranks have come this far."""
    exchange = ExpertExchange(rank)
    layers = [module for module in network.modules() if hasattr(module, "experts")]
    for layer in layers:
        layer.experts = SharedExperts(layer.experts, exchange)
    own, count = layers[0].experts.own, len(layers[0].experts.owners)
    log.info(
        "Rank %d of %d has experts %d to %d of %d", rank.index, rank.size, own[0], own[-1], count
    )
    return exchange


def step_along(network: Any) -> None:
    """Takes part in the other ranks' step, with no tokens of this rank's own."""
    for module in network.modules():
        if isinstance(module, SharedExperts):
            nothing = module.down.new_empty(0, module.down.shape[1])
            choices = nothing.new_empty(0, network.config.get_text_config().num_experts_per_tok)
            module(nothing, choices.long(), choices)


class SharedExperts(torch.nn.Module):
    """Replaces transformers' module of experts. The router stays as it is."""

    owners: Tensor

    def __init__(self, whole: Any, exchange: ExpertExchange) -> None:
        super().__init__()
        count = len(whole.gate_up_proj)
        owners = torch.arange(count) * exchange.size // count
        self.own = (owners == exchange.rank).nonzero().flatten().tolist()
        share = slice(self.own[0], self.own[-1] + 1)
        self.register_buffer("owners", owners)
        self.gate_up = torch.nn.Parameter(whole.gate_up_proj[share], requires_grad=False)
        self.down = torch.nn.Parameter(whole.down_proj[share], requires_grad=False)
        self._activation = whole.act_fn
        self._exchange = exchange

    def forward(self, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """A token goes once to each rank that has any of its experts, and returns as their sum."""
        exchange, ones = self._exchange, [1] * self._exchange.size
        wanted = hidden.new_zeros((len(hidden), exchange.size), dtype=torch.bool)
        wanted.scatter_(1, self.owners[experts], True)
        tokens = wanted.T.nonzero()[:, 1]
        to_each = wanted.sum(0).tolist()
        from_each = exchange.all_to_all(torch.tensor(to_each), ones, ones).tolist()

        # One message is quicker than three, and float32 holds all of them exactly.
        rows = torch.cat((hidden.float(), experts.float(), weights.float()), 1)[tokens]
        widths = [hidden.shape[1], experts.shape[1], weights.shape[1]]
        theirs, chosen, shares = exchange.all_to_all(rows, to_each, from_each).split(widths, 1)
        sums = self._compute(theirs.to(hidden.dtype), chosen.long(), shares)
        returned = exchange.all_to_all(sums, from_each, to_each)
        return returned.new_zeros(hidden.shape).index_add_(0, tokens, returned).to(hidden.dtype)

    def _compute(self, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        sums = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        for expert in sorted(set(experts.flatten().tolist()).intersection(self.own)):
            rows, choice = (experts == expert).nonzero(as_tuple=True)
            gate, up = linear(hidden[rows], self.gate_up[expert - self.own[0]]).chunk(2, -1)
            output = linear(self._activation(gate) * up, self.down[expert - self.own[0]])
            sums.index_add_(0, rows, output * weights[rows, choice, None])
        return sums

"""Finding out what a model's layers keep, by running three tokens through it.

Attention and the recurrent layers are replaced by ones that note how they are called, and that
keep each token to itself. The middle token is NaN. If that reaches its neighbours, then some other
layer looks across tokens, and it would mix up the sequences of a batch.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvferry.engines.torch.layers.batch import ATTENTION, UnsupportedLayerError
from kvferry.engines.torch.layers.layout import Layers, StateName, StateShape
from kvferry.engines.torch.layers.recurrent import LayerState

_TRACED = "kvferry_traced"
_TOKEN = 11
_POSITIONS = 1, 2, 1
_HARMLESS_KEYWORDS = {"paged_batch", "position_ids", "logits_to_keep", "return_dict"}
# The window is read from the mask, which is what transformers' own eager attention goes by.
_ATTENTION_KEYWORDS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}


@torch.inference_mode()
def trace_layers(network: Any) -> Layers:
    trace = _Trace()
    with _traced(network):
        logits = network(
            input_ids=torch.full((1, len(_POSITIONS)), _TOKEN),
            position_ids=torch.tensor([_POSITIONS]),
            attention_mask=torch.ones(1, len(_POSITIONS), dtype=torch.long),
            logits_to_keep=torch.tensor([0, 2]),
            use_cache=False,
            paged_batch=trace,
        ).logits
    if not trace.windows:
        raise UnsupportedLayerError("it has no attention layer that transformers lets it replace")
    if len(trace.shapes) > 1:
        raise UnsupportedLayerError("its attention layers differ in the number or size of heads")
    if logits.shape[1] != 2:
        raise UnsupportedLayerError("it ignores logits_to_keep")
    if logits.isnan().any():
        raise UnsupportedLayerError("a layer of an unknown kind looks across tokens")
    return Layers(*trace.shapes.pop(), trace.windows, trace.states)


@contextmanager
def _traced(network: Any) -> Iterator[None]:
    def use(implementation: str) -> None:
        for module in network.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = implementation

    def spoil(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.tensor([1]), torch.nan)

    use(_TRACED)
    with network.get_input_embeddings().register_forward_hook(spoil):
        yield
    use(ATTENTION)


class _Trace:
    """Takes the place of a `PagedBatch`."""

    def __init__(self) -> None:
        self.shapes: set[tuple[int, int, int]] = set()
        self.windows: dict[Hashable, int | None] = {}
        self.states: dict[Hashable, dict[StateName, StateShape]] = {}

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **keywords: Any,
    ) -> Tensor:
        self._check_call(layer, keywords, _ATTENTION_KEYWORDS)
        name = type(layer).__name__
        if False in (keywords.get("is_causal"), getattr(layer, "is_causal", None)):
            raise UnsupportedLayerError(f"{name} isn't causal")
        if not hasattr(attention_mask, "traced_window"):
            raise UnsupportedLayerError(f"{name} has a mask of its own")
        if not attention_mask.is_causal:
            raise UnsupportedLayerError(
                f"the mask of {name} is neither causal nor a sliding window"
            )
        if key.shape != value.shape:
            raise UnsupportedLayerError(f"{name} has keys and values of different sizes")
        if key.shape[2] != len(_POSITIONS):
            raise UnsupportedLayerError(f"{name} attends to more than the tokens")
        if not self.windows and _differ(key[:, :, 0], key[:, :, 2]):
            raise UnsupportedLayerError(f"{name} depends on a token's place in the batch")
        self.shapes.add((query.shape[1], key.shape[1], key.shape[3]))
        self.windows[layer] = attention_mask.traced_window
        return query.transpose(1, 2).contiguous() * 0

    def recur(
        self, layer: Any, forward: Callable[..., Any], hidden_states: Tensor, **keywords: Any
    ) -> Tensor:
        """Also checks that the state is all that it needs to go on."""
        self._check_call(layer, keywords, set())
        random = torch.Generator().manual_seed(0)
        rows = torch.randn(1, 6, hidden_states.shape[2], generator=random).to(hidden_states.dtype)
        state = LayerState({})
        parts = [forward(part, cache=state) for part in rows.split([3, 2, 1], 1)]
        if not state.tensors or _differ(torch.cat(parts, 1), forward(rows)):
            raise UnsupportedLayerError(f"{type(layer).__name__} can't go on from a saved state")
        self.states[layer] = {
            name: StateShape(tuple(tensor.shape[1:]), tensor.dtype)
            for name, tensor in sorted(state.tensors.items())
        }
        return hidden_states * 0

    def _check_call(self, layer: Any, keywords: dict[str, Any], known: set[str]) -> None:
        name = type(layer).__name__
        if layer in self.windows or layer in self.states:
            raise UnsupportedLayerError(f"one {name} runs twice for each token")
        for keyword, value in keywords.items():
            is_off = not isinstance(value, Tensor) and not value
            if not is_off and keyword not in known | _HARMLESS_KEYWORDS:
                raise UnsupportedLayerError(f"{name} uses {keyword}")


def _differ(one: Tensor, other: Tensor) -> bool:
    """By more than rounding does."""
    tolerance = 1e-3 if one.dtype == torch.float32 else 0.1
    return bool((one - other).float().norm() > tolerance * other.float().norm())


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Any:
    """Tries a mask far past its window, and passes the result to the layers that use it."""
    position = torch.tensor(2 * (local_size or 4096) + 1)
    keys, zero = torch.arange(int(position) + 2), torch.tensor(0)
    expected = (keys <= position) & (keys > position - (local_size or len(keys)))
    mask: Any = torch.zeros(1, 1, len(_POSITIONS), len(_POSITIONS))
    mask.is_causal = mask_function(zero, zero, position, keys).equal(expected)
    mask.traced_window = local_size
    return mask


AttentionInterface.register(_TRACED, AttentionInterface()[ATTENTION])
AttentionMaskInterface.register(_TRACED, _mask)

"""LoRA adapters. A step adds each one's product to its own rows of the adapted layers' outputs.

The base weights are never changed, and the layers have hooks only during a step that has adapters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module
from transformers.pytorch_utils import Conv1D

from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.devices import bind_thread
from kvferry.models.adapter import LoraModule, layer_key, read_adapter
from kvferry.models.tensors import StoredTensor
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import LoraAdapter

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPARED_ROWS = 1024
"""So much of a large weight is compared at once, so that it takes little memory."""


@dataclass(eq=False)
class LoraWeights:
    factors: dict[Module, tuple[Tensor, Tensor]]
    """For each layer, two matrices. Its input times both is what its output gains."""


def adapter_bytes(network: Any, rank: int) -> int:
    """The most that an adapter of this rank takes on a GPU."""
    weights: list[Tensor] = [layer.weight for layer in _adaptable(network).values()]
    return sum(rank * sum(weight.shape) * weight.element_size() for weight in weights)


def _adaptable(network: Any) -> dict[str, Any]:
    """Not a routed expert's layers, which get only some of the tokens."""
    embedding = network.get_input_embeddings()
    return {
        name: layer
        for name, layer in network.named_modules()
        if layer is embedding
        or (isinstance(layer, Linear | Conv1D) and "experts" not in name.split("."))
    }


class LoraLayers:
    """The layers of a network that an adapter may change."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._head = network.get_output_embeddings()
        self._layers: dict[str, Module] = {}

    @contextmanager
    def finding(self) -> Iterator[None]:
        """Around a step of one token, which shows the layers that take a row for each token."""

        def note(name: str, layer: Module, inputs: tuple[Tensor, ...], output: object) -> None:
            if inputs and isinstance(output, Tensor) and output.numel() == output.shape[-1]:
                self._layers[layer_key(name)] = layer

        with ExitStack() as hooks:
            for name, layer in _adaptable(self._network).items():
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            yield

    def load(self, adapter: LoraAdapter) -> LoraWeights:
        bind_thread(self._head.weight.device)
        factors = {}
        for module in read_adapter(adapter).modules:
            layer = self._layers.get(layer_key(module.name))
            if why := _misfit(module, layer):
                raise UsageError(f"The torch engine can't use the adapter {adapter.name}: {why}.")
            assert layer is not None
            factors[layer] = _factors(module, layer)
        return LoraWeights(factors)

    @contextmanager
    def applying(self, packed: list[Chunk], batch: list[Chunk]) -> Iterator[None]:
        """Tokens are in the order of `packed`, and the rows of logits in that of `batch`."""
        device = self._head.weight.device
        tokens = _Rows([c.adapter for c in packed for _ in c.inputs], device)
        samples = _Rows([c.adapter for c in batch if c.samples for _ in (0, *c.draft)], device)
        with ExitStack() as hooks:
            for layer in {layer for weights in tokens.adapters for layer in weights.factors}:
                add = _adding(samples if layer is self._head else tokens)
                hooks.enter_context(layer.register_forward_hook(add))
            yield


class _Rows:
    """Which adapter each row of a step has, if any."""

    def __init__(self, owners: list[Any], device: torch.device) -> None:
        self.adapters: set[LoraWeights] = set(owners) - {None}
        self._owners, self._device = owners, device
        self._found: dict[tuple[int, int], dict[LoraWeights, slice | Tensor]] = {}

    def by_adapter(self, start: int, end: int) -> dict[LoraWeights, slice | Tensor]:
        """Of the rows in this range, counted from its start."""
        if (start, end) not in self._found:
            rows = defaultdict(list)
            for row, owner in enumerate(self._owners[start:end]):
                if owner:
                    rows[owner].append(row)
            self._found[start, end] = {owner: self._index(own) for owner, own in rows.items()}
        return self._found[start, end]

    def _index(self, rows: list[int]) -> slice | Tensor:
        if rows[-1] - rows[0] == len(rows) - 1:
            return slice(rows[0], rows[-1] + 1)  # which copies nothing
        return torch.tensor(rows, device=self._device)


def _adding(rows: _Rows) -> Callable[[Module, tuple[Tensor, ...], Tensor], Tensor]:
    """A hook for one layer and one step. A recurrent layer takes the rows in several calls."""
    end = 0

    def add(layer: Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        nonlocal end
        given, sums = inputs[0].flatten(0, output.ndim - 2), output.flatten(0, -2)
        start, end = end, end + len(sums)
        for weights, own in rows.by_adapter(start, end).items():
            if layer in weights.factors:
                a, b = weights.factors[layer]
                low = a[given[own]] if isinstance(layer, Embedding) else given[own].to(a.dtype) @ a
                sums[own] += low @ b
        return sums.view(output.shape)

    return add


def _misfit(module: LoraModule, layer: Any) -> str | None:
    """`find_adapter` can't tell all this from a checkpoint that is quantized or pickled."""
    if layer is None:
        return f"{module.name} is none of the model's linear layers"
    shape = list(layer.weight.shape if isinstance(layer, Linear) else layer.weight.T.shape)
    if module.shape != shape:
        return f"its {module.name} has the shape {module.shape}, and the model's has {shape}"
    for name, copy in module.base_copies.items():
        if not _is_same(_tensor(copy), getattr(layer, name, None)):
            return f"it comes with a {name} for {module.name} that isn't the model's own"
    return None


def _is_same(copy: Tensor, original: Tensor | None) -> bool:
    """Either may have been rounded to 16 bits."""
    return (
        original is not None
        and copy.shape == original.shape
        and all(
            torch.allclose(theirs.float(), ours.cpu().float(), rtol=2**-7, atol=1e-7)
            for theirs, ours in zip(
                copy.split(_COMPARED_ROWS), original.split(_COMPARED_ROWS), strict=True
            )
        )
    )


def _factors(module: LoraModule, layer: Any) -> tuple[Tensor, Tensor]:
    scale = module.scale * float(getattr(layer, "embed_scale", 1))  # as Gemma's embeddings have
    a, b = _tensor(module.a).T, _tensor(module.b).T.float() * scale
    device = layer.weight.device
    # Few CPUs have 16-bit arithmetic.
    dtype = torch.float32 if device.type == "cpu" else layer.weight.dtype
    return a.to(device, dtype, copy=True), b.to(device, dtype)


def _tensor(stored: StoredTensor) -> Tensor:
    return torch.frombuffer(stored.data, dtype=_DTYPES[stored.dtype]).view(stored.shape)

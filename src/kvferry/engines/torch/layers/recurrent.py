"""Recurrent layers run transformers' own code, on state that is read from and written to blocks."""

import math
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.layers.layout import CacheLayout, StateName, StateShape


def recurrent_layers(network: torch.nn.Module) -> list[torch.nn.Module]:
    """They all convolve over the tokens, and take a cache for what comes before them."""
    return [
        module
        for module in network.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        and "cache" in signature(module.forward).parameters
    ]


class LayerState:
    """The part of transformers' `Cache` that a recurrent layer uses, for one call of one layer."""

    def __init__(self, tensors: dict[StateName, Tensor]) -> None:
        self.tensors = tensors

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """For a single token, the layer updates it in place."""
        return self.tensors.get(("conv", state_idx))

    def update_conv_state(
        self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        whole = pad(new, (conv_kernel_size, 0)) if before is None else torch.cat((before, new), -1)
        self.tensors["conv", state_idx] = whole[..., -conv_kernel_size:].clone()
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions come with the batch."""


class Snapshots:
    """The snapshots that some chunks of one length read, and those that they write."""

    def __init__(self, kv: Tensor, layout: CacheLayout, chunks: list[Chunk]) -> None:
        self._pages = kv.view(torch.uint8).view(-1, layout.page_bytes)
        self._sequences, per_block = len(chunks), layout.pages_per_block

        def pages_of(entries: list[list[int]]) -> Tensor:
            firsts = torch.tensor(entries, device=kv.device)[:, :, None] * per_block
            return (firsts + torch.arange(per_block, device=kv.device)).flatten(1)

        self._read = pages_of([c.groups[-1][c.start] for c in chunks]) if chunks[0].start else None
        self._written = pages_of([chunk.groups[-1][chunk.end] for chunk in chunks])

    def run(
        self,
        forward: Callable[..., Any],
        places: Mapping[StateName, tuple[StateShape, slice]],
        rows: Tensor,
    ) -> Tensor:
        state = LayerState({})
        if self._read is not None:
            for name, ((shape, dtype), pages) in places.items():
                flat = self._pages.view(dtype)[self._read[:, pages]].flatten(1)
                state.tensors[name] = flat[:, : math.prod(shape)].unflatten(1, shape)
        output: Tensor = forward(rows.unflatten(0, (self._sequences, -1)), cache=state)
        for name, ((_, dtype), pages) in places.items():
            pool, flat = self._pages.view(dtype), state.tensors[name].to(dtype).flatten(1)
            if spare := -flat.shape[1] % pool.shape[1]:
                flat = pad(flat, (0, spare))
            pool[self._written[:, pages]] = flat.unflatten(1, (-1, pool.shape[1]))
        return output.flatten(0, 1)

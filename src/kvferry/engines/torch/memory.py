"""The tensor that holds every block."""

import math
from typing import Any

import torch


def block_shape(config: Any, block_size: int) -> tuple[int, ...]:
    """Layer, K or V, head, token, dimension."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, 2, heads, block_size, head_dim


def block_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


class KvMemory:
    """The block is the outermost dimension, so that each is one range of bytes."""

    def __init__(
        self, blocks: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.kv = torch.empty((blocks, *shape), dtype=dtype, device=device)
        self.block_bytes = block_bytes(shape, dtype)
        self._bytes = self.kv.view(blocks, -1).view(torch.uint8)
        # On a stream of their own, copies don't queue behind the step's kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(self, block: int) -> memoryview:
        if not self._stream:
            return self._bytes[block].numpy().data
        with self._stream:
            return self._bytes[block].cpu().numpy().data

    def write(self, block: int, data: memoryview) -> None:
        if not self._stream:
            self.read(block)[:] = data
            return
        with self._stream:
            self._bytes[block].copy_(torch.frombuffer(data, dtype=torch.uint8))
        self._stream.synchronize()

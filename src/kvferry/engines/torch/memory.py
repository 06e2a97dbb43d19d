"""The tensor that holds every block."""

import math
import mmap
from contextlib import nullcontext, suppress
from typing import Any

import torch

from kvferry.protocol.engine import Swap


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
        self,
        blocks: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        *,
        pinned: bool = False,
    ) -> None:
        self.block_bytes = block_bytes(shape, dtype)
        if device.type == "cpu" and blocks and not pinned:
            self.kv = _in_huge_pages(blocks * self.block_bytes).view(dtype).view(blocks, *shape)
        else:
            self.kv = torch.empty((blocks, *shape), dtype=dtype, device=device, pin_memory=pinned)
        self._bytes = self.kv.flatten(1).view(torch.uint8)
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

    def swap(self, host: "KvMemory", swaps: list[Swap]) -> None:
        # A stream object can't be entered from two threads at once.
        stream = self._stream and torch.cuda.Stream(self.kv.device)
        with stream or nullcontext():
            for to_host, device_block, host_block in swaps:
                ours, theirs = self._bytes[device_block], host._bytes[host_block]
                target, source = (theirs, ours) if to_host else (ours, theirs)
                target.copy_(source, non_blocking=True)
        if stream:
            stream.synchronize()


def _in_huge_pages(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)

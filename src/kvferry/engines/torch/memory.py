"""The tensor that holds every block."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from kvferry.engines.step_engine import Swap
from kvferry.engines.torch.devices import bind_thread
from kvferry.kv.transfer.shared_memory import allocate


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
        shared: bool = False,
    ) -> None:
        """Peers on this machine can read blocks straight out of `shared` memory."""
        self.is_on_host = device.type == "cpu"
        self.block_bytes = block_bytes(shape, dtype)
        if self.is_on_host and blocks and not pinned:
            pages = allocate(blocks * self.block_bytes, shared=shared)
            self.kv = torch.frombuffer(pages, dtype=dtype).view(blocks, *shape)
        else:
            self.kv = torch.empty((blocks, *shape), dtype=dtype, device=device, pin_memory=pinned)
        self._bytes = self.kv.flatten(1).view(torch.uint8)
        # On a stream of their own, copies don't queue behind the step's kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def view(self, block: int) -> Any:
        bind_thread(self.kv.device)
        return self.read(block) if self.is_on_host else self._bytes[block]

    def read(self, block: int) -> memoryview:
        if not self._stream:
            return self._bytes[block].numpy().data
        with self._copying():
            return self._bytes[block].cpu().numpy().data

    def write(self, block: int, data: memoryview) -> None:
        if not self._stream:
            self.read(block)[:] = data
            return
        with self._copying():
            self._bytes[block].copy_(torch.frombuffer(data, dtype=torch.uint8))
        self._stream.synchronize()

    def swap(self, host: "KvMemory", swaps: list[Swap]) -> None:
        with self._copying():
            for to_host, device_block, host_block in swaps:
                ours, theirs = self._bytes[device_block], host._bytes[host_block]
                target, source = (theirs, ours) if to_host else (ours, theirs)
                target.copy_(source, non_blocking=True)
        if self._stream:
            self._stream.synchronize()

    def _copying(self) -> AbstractContextManager[object]:
        """Any thread may copy. A stream object can't itself be entered from two at once."""
        bind_thread(self.kv.device)
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

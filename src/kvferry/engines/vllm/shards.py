"""One worker's shard of each block, as opaque bytes."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor


class BlockShards:
    def __init__(self, caches: list[Tensor], blocks: int) -> None:
        """Each layer's cache has its blocks first. A kernel may have cut them into equal parts."""
        distinct = {cache.data_ptr(): cache for cache in caches}.values()
        self._layers = [cache.view(torch.uint8).unflatten(0, (blocks, -1)) for cache in distinct]
        self._sizes = [layer[0].numel() for layer in self._layers]
        self.shard_bytes = sum(self._sizes)
        self.layout = str([(c.dtype, c.shape[1:], c.stride()[1:]) for c in distinct])
        self._device = self._layers[0].device
        # On a stream of their own, copies don't queue behind a step.
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    @staticmethod
    def can_copy(caches: list[Tensor], blocks: int) -> bool:
        return bool(caches) and all(
            isinstance(cache, Tensor) and len(cache) % blocks == 0 and cache.stride(-1) == 1
            for cache in caches
        )

    @torch.inference_mode()
    def read(self, blocks: list[int]) -> list[memoryview]:
        with self._on_own_stream():
            index = torch.tensor(blocks, device=self._device)
            parts = [layer.index_select(0, index).flatten(1) for layer in self._layers]
            return [row.data for row in torch.cat(parts, dim=1).cpu().numpy()]

    @torch.inference_mode()
    def write(self, blocks: list[int], data: list[memoryview]) -> None:
        rows = torch.from_numpy(np.stack([np.frombuffer(shard, np.uint8) for shard in data]))
        with self._on_own_stream():
            index = torch.tensor(blocks, device=self._device)
            parts = rows.to(self._device).split(self._sizes, dim=1)
            for layer, part in zip(self._layers, parts, strict=True):
                layer.index_copy_(0, index, part.unflatten(1, layer.shape[1:]))
        if self._stream:
            self._stream.synchronize()

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

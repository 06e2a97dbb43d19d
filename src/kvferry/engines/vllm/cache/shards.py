"""One worker's shard of each page, as opaque bytes.

On a GPU, copies go through pinned memory on a stream of their own, so they neither wait for a step
nor hold one up.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from kvferry.engines.vllm.cache.block_index import Location


class BlockShards:
    def __init__(self, groups: list[list[Tensor]], blocks: int) -> None:
        """Each layer's cache has its blocks first. A kernel may have cut them into equal parts."""
        distinct = [{cache.data_ptr(): cache for cache in group}.values() for group in groups]
        self._groups = [
            [cache.view(torch.uint8).unflatten(0, (blocks, -1)) for cache in group]
            for group in distinct
        ]
        sizes = [sum(layer[0].numel() for layer in group) for group in self._groups]
        self.shard_bytes = max(sizes)
        """vLLM makes the groups nearly equal. A smaller one's shard is padded."""
        self.layout = str([[(c.dtype, c.shape[1:], c.stride()[1:]) for c in g] for g in distinct])
        self._device = self._groups[0][0].device
        self.is_cuda = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if self.is_cuda else None

    @staticmethod
    def can_copy(groups: list[list[Tensor]], blocks: int) -> bool:
        return all(groups) and all(
            isinstance(c, Tensor) and c.ndim > 1 and len(c) % blocks == 0 and c.stride(-1) == 1
            for group in groups
            for c in group
        )

    @torch.inference_mode()
    def read(self, locations: list[Location]) -> list[memoryview]:
        with self._on_own_stream():
            self.gather(locations, rows := self.device_rows(len(locations)))
            if self.is_cuda:
                rows = self._host_rows(len(rows)).copy_(rows, non_blocking=True)
        return [row.data for row in rows.numpy()]

    def write(self, locations: list[Location], data: list[memoryview]) -> None:
        self.scatter(locations, self.stage(data))

    def device_rows(self, count: int) -> Tensor:
        with self._on_own_stream():
            return torch.zeros((count, self.shard_bytes), dtype=torch.uint8, device=self._device)

    @torch.inference_mode()
    def gather(self, locations: list[Location], rows: Tensor) -> None:
        with self._on_own_stream():
            for layer, blocks, part in self._parts(locations, rows):
                part.copy_(layer.index_select(0, blocks))

    def scatter(self, locations: list[Location], rows: Tensor) -> None:
        with self._on_own_stream():
            self.place(locations, rows)

    @torch.inference_mode()
    def stage(self, data: list[memoryview]) -> Tensor:
        """Brings shards to the device, one in each row, before it is known where they go."""
        with self._on_own_stream():
            rows = self._host_rows(len(data))
            np.stack([np.frombuffer(shard, np.uint8) for shard in data], out=rows.numpy())
            return rows.to(self._device, non_blocking=True)

    @torch.inference_mode()
    def place(self, locations: Sequence[Location | None], rows: Tensor) -> None:
        """Queues the copy of each staged row that has a location on the caller's stream."""
        for layer, blocks, part in self._parts(locations, rows):
            layer.index_copy_(0, blocks, part)
        if self.is_cuda:
            rows.record_stream(torch.cuda.current_stream(self._device))

    def _parts(
        self, locations: Sequence[Location | None], rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """A layer, some of its blocks, and the part of `rows` that stands for them."""
        end = 0
        for group, run in groupby(locations, lambda one: one[0] if one else None):
            members = list(run)
            start, end, offset = end, end + len(members), 0
            if group is None:
                continue
            ids = torch.tensor([one[1] for one in members if one], pin_memory=self.is_cuda)
            blocks = ids.to(self._device, non_blocking=True)
            for layer in self._groups[group]:
                size = layer[0].numel()
                part = rows[start:end, offset : offset + size]
                yield layer, blocks, part.unflatten(1, layer.shape[1:])
                offset += size

    def _host_rows(self, count: int) -> Tensor:
        """torch keeps pinned memory for reuse, until the copies that use it have ended."""
        return torch.empty(
            (count, self.shard_bytes), dtype=torch.uint8, device="cpu", pin_memory=self.is_cuda
        )

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """What is queued within has been done by the end."""
        if self._stream is None:
            yield
            return
        # A new thread starts on the first GPU, and would make a context there.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

"""One forward pass for a mixed batch."""

from typing import Any

import torch

from kvferry.engines.torch.attention import PagedBatch
from kvferry.engines.torch.memory import KvMemory
from kvferry.engines.torch.sampling import sample
from kvferry.protocol.engine import Chunk
from kvferry.protocol.messages import Capacity


class TorchEngine:
    def __init__(self, network: Any, memory: KvMemory, capacity: Capacity) -> None:
        self._network = network
        self.memory = memory
        self.capacity = capacity

    @torch.inference_mode()
    def step(self, batch: list[Chunk]) -> list[list[int]]:
        tokens = iter(sample(self.logits(batch), [chunk for chunk in batch if chunk.samples]))
        if self.memory.kv.is_cuda:
            # Blocks get their keys when the step returns, and may be read at once.
            torch.cuda.current_stream(self.memory.kv.device).synchronize()
        return [[next(tokens)] if chunk.samples else [] for chunk in batch]

    @torch.inference_mode()
    def logits(self, batch: list[Chunk]) -> torch.Tensor:
        """Compute the batch's KV, and a row of logits for each chunk that samples."""
        paged = PagedBatch(batch, self.memory.kv)
        output = self._network(
            input_ids=paged.tokens[None],
            position_ids=paged.positions[None],
            logits_to_keep=paged.sampling_rows,
            use_cache=False,
            paged_batch=paged,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def transfer_delay_s(self, blocks: int) -> float:
        return 0.0

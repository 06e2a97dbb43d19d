"""What the batcher asks of an engine, and what a transfer asks of its memory."""

from typing import Protocol

from msgspec import Struct

from kvferry.protocol.messages import Capacity, Sampling


class Chunk(Struct, frozen=True, gc=False):
    """One sequence's share of a step: compute the KV of `tokens[start:end]` into its `blocks`.

    The lists belong to the sequence, which leaves them alone until the step has finished.
    """

    tokens: list[int]
    start: int
    end: int
    blocks: list[int]
    prompt_tokens: int
    sampling: Sampling

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the end of its sequence, and so yields a token."""
        return self.end == len(self.tokens)

    @property
    def barred_tokens(self) -> frozenset[int]:
        too_early = self.end - self.prompt_tokens < self.sampling.min_tokens
        return self.sampling.stop_token_ids if too_early else frozenset()


class BlockMemory(Protocol):
    """Blocks as opaque bytes. Safe to use during a step, on blocks that the step doesn't write."""

    @property
    def block_bytes(self) -> int: ...

    def read(self, block: int) -> memoryview: ...

    def write(self, block: int, data: memoryview) -> None: ...


class Engine(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def memory(self) -> BlockMemory: ...

    def step(self, batch: list[Chunk]) -> list[list[int]]:
        """Compute every chunk, and return each one's new tokens: none unless it `samples`."""

    def transfer_delay_s(self, blocks: int) -> float:
        """How much longer than the real copy a fetch should take. Only a simulation adds any."""

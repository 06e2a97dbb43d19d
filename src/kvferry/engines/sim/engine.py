"""A model whose KV is a checksum, so that a wrong, stale or missing block changes its text."""

import struct
import time
from hashlib import blake2b
from zlib import crc32

from kvferry.protocol.engine import Chunk
from kvferry.protocol.messages import Capacity
from kvferry.protocol.profiles import Profile

_SLOT = struct.Struct("<I")


class SimMemory:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_bytes = block_size * _SLOT.size
        self._bytes = memoryview(bytearray(blocks * self.block_bytes))

    def read(self, block: int) -> memoryview:
        return self._bytes[block * self.block_bytes : (block + 1) * self.block_bytes]

    def write(self, block: int, data: memoryview) -> None:
        self.read(block)[:] = data


class SimEngine:
    def __init__(self, profile: Profile, vocab_size: int) -> None:
        self.memory = SimMemory(profile.kv_blocks, profile.block_size)
        self.capacity = Capacity(
            profile.kv_blocks,
            profile.block_size,
            self.memory.block_bytes,
            min(profile.max_num_seqs, profile.max_num_batched_tokens),
            profile.max_num_batched_tokens,
        )
        self.profile = profile
        self._vocab_size = vocab_size

    def step(self, batch: list[Chunk]) -> list[list[int]]:
        done_at = time.monotonic() + self.profile.step_s(batch)
        sampled = self.compute(batch)
        time.sleep(max(0.0, done_at - time.monotonic()))
        return sampled

    def compute(self, batch: list[Chunk]) -> list[list[int]]:
        """A step without its delay, for a host that keeps virtual time."""
        for chunk in batch:
            self._write_kv(chunk)
        return [[self._sample(chunk)] if chunk.samples else [] for chunk in batch]

    def transfer_delay_s(self, blocks: int) -> float:
        return self.profile.transfer_s(blocks)

    def _slot(self, chunk: Chunk, position: int) -> tuple[memoryview, int]:
        index, offset = divmod(position, self.capacity.block_size)
        return self.memory.read(chunk.blocks[index]), offset * _SLOT.size

    def _write_kv(self, chunk: Chunk) -> None:
        # As in a real model, a token's KV depends on all that came before it.
        (value,) = _SLOT.unpack_from(*self._slot(chunk, chunk.start - 1)) if chunk.start else (0,)
        for position in range(chunk.start, chunk.end):
            value = crc32(_SLOT.pack(chunk.tokens[position]), value)
            _SLOT.pack_into(*self._slot(chunk, position), value)

    def _sample(self, chunk: Chunk) -> int:
        kv = b"".join(map(self.memory.read, chunk.blocks))[: chunk.end * _SLOT.size]
        seed = chunk.sampling.seed if chunk.sampling.temperature else 0
        draw = int.from_bytes(blake2b(kv, digest_size=8, salt=seed.to_bytes(8)).digest())
        barred = chunk.barred_tokens
        candidates = ((draw + shift) % self._vocab_size for shift in range(len(barred) + 1))
        return next((token for token in candidates if token not in barred), 0)

"""A model whose KV is a checksum, so that a wrong, stale or missing block changes its text."""

import struct
import time
from collections.abc import Iterator
from hashlib import blake2b
from zlib import crc32

from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import Profile
from kvferry.engines.step_engine import Chunk, SamplerInput, StepOutput, Swap
from kvferry.models.adapter import read_adapter
from kvferry.protocol.cache_groups import SlidingWindow
from kvferry.protocol.types import EVERY_ABILITY, Capacity, LoraAdapter

_SLOT = struct.Struct("<I")


class SimMemory:
    is_on_host = True

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_bytes = block_size * _SLOT.size
        self._bytes = memoryview(bytearray(blocks * self.block_bytes))

    def read(self, block: int) -> memoryview:
        return self._bytes[block * self.block_bytes : (block + 1) * self.block_bytes]

    view = read

    def write(self, block: int, data: memoryview) -> None:
        self.read(block)[:] = data


class SimEngine:
    lockstep = None
    compile_grammar = None

    def __init__(self, profile: Profile, vocab_size: int, settings: EngineSettings) -> None:
        self.memory = SimMemory(profile.kv_blocks, profile.block_size)
        capacity = Capacity(
            profile.kv_blocks,
            profile.block_size,
            self.memory.block_bytes,
            min(profile.max_num_seqs, profile.max_num_batched_tokens),
            profile.max_num_batched_tokens,
            abilities=EVERY_ABILITY - {"logprobs", "grammar"},
            groups=profile.groups,
        )
        real_bytes = profile.block_size * profile.kv_bytes_per_token
        self.capacity = settings.with_batching(capacity, real_bytes)
        self.host_memory = SimMemory(self.capacity.host_blocks, profile.block_size)
        self.profile = profile
        self._vocab_size = vocab_size

    def step(self, batch: list[Chunk]) -> list[StepOutput]:
        done_at = time.monotonic() + self.profile.step_s(batch)
        sampled = self.compute(batch)
        if (left_s := done_at - time.monotonic()) > 0:
            time.sleep(left_s)
        return sampled

    def compute(self, batch: list[Chunk]) -> list[StepOutput]:
        """A step without its delay, for a host that keeps virtual time."""
        for chunk in batch:
            self._write_kv(chunk)
        return [StepOutput(chunk.accepted(self._sample_all(chunk))) for chunk in batch]

    def load_adapter(self, adapter: LoraAdapter) -> str:
        """Its digest stands for its weights."""
        return read_adapter(adapter).digest

    def swap(self, swaps: list[Swap]) -> None:
        self.copy(swaps)
        time.sleep(self.profile.swap_s(len(swaps)))

    def copy(self, swaps: list[Swap]) -> None:
        """A swap without its delay."""
        for to_host, device_block, host_block in swaps:
            if to_host:
                self.host_memory.write(host_block, self.memory.read(device_block))
            else:
                self.memory.write(device_block, self.host_memory.read(host_block))

    def _slot(self, chunk: Chunk, position: int) -> tuple[memoryview, int]:
        index, offset = divmod(position, self.capacity.block_size)
        return self.memory.read(chunk.blocks[index]), offset * _SLOT.size

    def _write_kv(self, chunk: Chunk) -> None:
        # As in a real model, a token's KV depends on all that came before it.
        (value,) = _SLOT.unpack_from(*self._slot(chunk, chunk.start - 1)) if chunk.start else (0,)
        for position, slot, salt in self._group_slots(chunk, written=False):
            (expected,) = _SLOT.unpack_from(*self._slot(chunk, position))
            if _SLOT.unpack_from(*slot) != (expected ^ salt,):
                value = crc32(b"wrong", value)
        values, adapter = {}, str(chunk.adapter or "").encode()
        for position, token in enumerate(chunk.inputs, chunk.start):
            values[position] = value = crc32(adapter + _SLOT.pack(token), value)
            if position >= chunk.filled:
                _SLOT.pack_into(*self._slot(chunk, position), value)
        for position, slot, salt in self._group_slots(chunk, written=True):
            _SLOT.pack_into(*slot, values[position] ^ salt)

    def _group_slots(
        self, chunk: Chunk, *, written: bool
    ) -> Iterator[tuple[int, tuple[memoryview, int], int]]:
        """The slots of entries that a chunk reads, or those that it writes.

        Each holds the KV of some position, with a salt of its own. So a hybrid model writes the
        text that the plain one does, unless an entry is wrong.
        """
        size, start, end = self.capacity.block_size, chunk.start, chunk.end + len(chunk.draft)
        for number, entries in enumerate(chunk.groups):
            group = self.capacity.groups[number]
            seen = group.window - 1 if isinstance(group, SlidingWindow) else 1
            positions = range(start, end) if written else range(max(0, start - seen), start)
            for position in positions if isinstance(group, SlidingWindow) else positions[-1:]:
                for part, block in enumerate(entries[group.key(position + 1, size)], 1):
                    slot = self.memory.read(block), position % size * _SLOT.size
                    yield position, slot, number << 16 | part

    def _sample_all(self, chunk: Chunk) -> list[int]:
        return [self._sample(sample, chunk.blocks) for sample in chunk.sampler_inputs()]

    def _sample(self, sample: SamplerInput, blocks: list[int]) -> int:
        kv = b"".join(map(self.memory.read, blocks))[: len(sample.tokens) * _SLOT.size]
        seed = sample.sampling.seed if sample.sampling.temperature else 0
        number = int.from_bytes(blake2b(kv, digest_size=8, salt=seed.to_bytes(8)).digest())
        barred = sample.barred_tokens
        candidates = ((number + shift) % self._vocab_size for shift in range(len(barred) + 1))
        return next((token for token in candidates if token not in barred), 0)

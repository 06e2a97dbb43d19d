"""Cost profiles: what a step costs on some hardware, and how much KV that hardware holds."""

from pathlib import Path

import msgspec
from msgspec import Struct

from kvferry.config.bounds import NonNegativeFloat, NonNegativeInt, PositiveInt
from kvferry.config.files import user_path
from kvferry.config.mapping import read_mapping
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Chunk
from kvferry.protocol.errors import UsageError


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    base_ms: NonNegativeFloat = 0.0
    sequence_ms: NonNegativeFloat = 0.0
    context_token_ms: NonNegativeFloat = 0.0
    prefill_token_ms: NonNegativeFloat = 0.0
    prefill_pair_ms: NonNegativeFloat = 0.0
    kv_blocks: PositiveInt = 65536
    block_size: PositiveInt = 16
    kv_bytes_per_token: NonNegativeInt = 0
    max_num_seqs: PositiveInt = 256
    max_num_batched_tokens: PositiveInt = 2048
    link_gb_per_s: NonNegativeFloat = 0.0
    """0 means that a transfer takes no time."""
    swap_gb_per_s: NonNegativeFloat = 0.0

    def step_s(self, batch: list[Chunk]) -> float:
        context = prefill = pairs = 0
        for chunk in batch:
            context += chunk.start
            count = chunk.end - chunk.start + len(chunk.draft)
            if count > 1 or chunk.end <= chunk.prompt_tokens:
                prefill += count
                pairs += count * (2 * chunk.start + count - 1) // 2
        return (
            self.base_ms
            + self.sequence_ms * len(batch)
            + self.context_token_ms * context
            + self.prefill_token_ms * prefill
            + self.prefill_pair_ms * pairs
        ) / 1000

    def transfer_s(self, blocks: int) -> float:
        return self._copy_s(blocks, self.link_gb_per_s)

    def swap_s(self, blocks: int) -> float:
        return self._copy_s(blocks, self.swap_gb_per_s)

    def _copy_s(self, blocks: int, gb_per_s: float) -> float:
        if not gb_per_s:
            return 0.0
        return blocks * self.block_size * self.kv_bytes_per_token / (gb_per_s * 1e9)


_PCIE_GB_PER_S = 20
"""An estimate of what 16 lanes of PCIe 4 carry."""

BUILT_IN = {
    "instant": Profile(),
    # Estimated from the card's memory bandwidth and arithmetic rate.
    "a10-7b": Profile(
        base_ms=30,
        sequence_ms=0.15,
        context_token_ms=0.0012,
        prefill_token_ms=0.23,
        kv_blocks=851,
        kv_bytes_per_token=524_288,
        link_gb_per_s=3,
        swap_gb_per_s=_PCIE_GB_PER_S,
    ),
    # These two are fitted to LLMServingSim's per-layer measurements of Llama-3.1-8B.
    "rtx4090-8b": Profile(
        base_ms=16.9,
        sequence_ms=0.0417,
        context_token_ms=0.000147,
        prefill_token_ms=0.0782,
        prefill_pair_ms=4.16e-6,
        kv_blocks=2588,
        kv_bytes_per_token=131_072,
        link_gb_per_s=3,
        swap_gb_per_s=_PCIE_GB_PER_S,
    ),
    "pro6000-8b": Profile(
        base_ms=11.1,
        sequence_ms=0.0191,
        context_token_ms=0.000089,
        prefill_token_ms=0.0317,
        prefill_pair_ms=2.36e-6,
        kv_blocks=2100,
        block_size=256,
        kv_bytes_per_token=131_072,
        link_gb_per_s=3,
        swap_gb_per_s=_PCIE_GB_PER_S,
    ),
}


_SIZES = ("block_size", "kv_blocks", "max_num_seqs", "max_num_batched_tokens")


def choose_profile(settings: EngineSettings, default: str = "instant") -> Profile:
    name = settings.profile or default
    profile = BUILT_IN.get(name) or _read_profile(user_path(name))
    sizes = {size: value for size in _SIZES if (value := getattr(settings, size))}
    if settings.block_size and not settings.kv_blocks:  # the same memory, cut differently
        sizes["kv_blocks"] = max(1, profile.kv_blocks * profile.block_size // settings.block_size)
    return msgspec.structs.replace(profile, **sizes)


def _read_profile(path: Path) -> Profile:
    if not path.exists():
        raise UsageError(f"--profile {path} is neither a file nor one of {', '.join(BUILT_IN)}.")
    types = {field.name: field.type for field in msgspec.structs.fields(Profile)}
    values = read_mapping(path, types)
    if not values:
        raise UsageError(f"The profile {path} is empty.")
    return Profile(**{name: value.parse(types[name]) for name, value in values.items()})

"""Choosing a cost profile: built in or from a file, with the engine's settings on top."""

from pathlib import Path

import msgspec

from kvferry.engines.settings import EngineSettings
from kvferry.files.mapping import read_mapping
from kvferry.files.text import user_path
from kvferry.protocol.errors import UsageError
from kvferry.protocol.profiles import BUILT_IN, Profile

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

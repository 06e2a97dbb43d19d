from dataclasses import dataclass
from typing import Literal

from kvferry.protocol.bounds import PositiveInt, Text


@dataclass(frozen=True)
class EngineSettings:
    engine: Literal["torch", "sim"] = "torch"
    """torch runs the model. sim makes up tokens, at the pace of a cost profile."""

    device: Text = "auto"
    """[torch] cpu, cuda, or one GPU such as cuda:1. auto takes the GPUs if there are any."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """[torch] auto is float32 on a CPU, and the model's own on a GPU."""

    profile: Text | None = None
    """[sim] A profile's file, or instant (serve's default), a10-7b, rtx4090-8b or pro6000-8b."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its answer together. By default, the model's limit."""

    block_size: PositiveInt | None = None
    """Tokens in a block. By default 16, or the profile's."""

    kv_blocks: PositiveInt | None = None
    """Blocks on each instance. By default what the GPU holds, 1 GB on a CPU, or the profile's."""

    max_num_seqs: PositiveInt | None = None
    """The most requests in a step. By default 64 on a CPU, 256 on a GPU, or the profile's."""

    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in a step. By default 256 on a CPU, 2048 on a GPU, or the profile's."""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Literal

import msgspec

from kvferry.config.bounds import PositiveInt, Text
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import Capacity

UpstreamKind = Literal["auto", "vllm", "sglang", "llama.cpp", "ollama", "bladellm", "openai"]

_SWAP_BYTES = 4 << 30
_SWAP_POOLS = 4
_SWAP_WATERMARK = 0.01


def _only(*engines: str) -> dict[str, tuple[str, ...]]:
    return {"for": engines}


@dataclass(frozen=True)
class EngineSettings:
    engine: Literal["torch", "vllm", "remote", "sim"] = "torch"
    """torch runs the model, and vllm has vLLM run it. remote uses servers that are running
    already. sim makes up tokens, at the pace of a cost profile."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its answer together. By default the model's limit, unless
    vLLM chooses less or a simulated instance holds less."""

    kv_blocks: PositiveInt | None = None
    """Blocks on each instance. By default what the GPU holds, 1 GB on a CPU, what an upstream
    reports (in blocks of 16 tokens), or the profile's."""

    max_num_seqs: PositiveInt | None = None
    """The most requests in a step. By default 64 on a CPU, 256 on a GPU, or what vLLM, the
    upstream or the profile says."""

    block_size: PositiveInt | None = field(default=None, metadata=_only("torch", "vllm", "sim"))
    """Tokens in a block. By default 16, or what vLLM or the profile says."""

    max_num_batched_tokens: PositiveInt | None = field(
        default=None, metadata=_only("torch", "vllm", "sim")
    )
    """The most tokens in a step. By default 256 on a CPU, 2048 on a GPU, or what vLLM or the
    profile says."""

    preemption_mode: Literal["recompute", "swap"] = field(
        default="recompute", metadata=_only("torch", "sim")
    )
    """What becomes of a preempted request's KV. swap keeps it in host memory, and evicted prefixes
    too."""

    swap_blocks: PositiveInt | None = field(default=None, metadata=_only("torch", "sim"))
    """Blocks of host memory for each instance. By default 4 GB, or 4 times --kv-blocks if that is
    less."""

    watermark: Annotated[float, msgspec.Meta(ge=0, le=0.5)] | None = field(
        default=None, metadata=_only("torch", "sim")
    )
    """The share of blocks that an admission or swap-in must leave free. By default 0.01 with swap,
    and otherwise 0."""

    lookahead_tokens: Annotated[int, msgspec.Meta(ge=0, le=64)] = field(
        default=0, metadata=_only("torch", "sim")
    )
    """How many tokens to guess in each step, from a request's own. It never changes an answer."""

    device: Text = field(default="auto", metadata=_only("torch", "vllm"))
    """cpu, cuda, or one GPU such as cuda:1. auto takes the GPUs if there are any."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(
        default="auto", metadata=_only("torch", "vllm")
    )
    """auto is float32 on a CPU, and the model's own on a GPU."""

    tensor_parallel_size: PositiveInt = field(default=1, metadata=_only("vllm"))
    """GPUs for each instance."""

    enable_expert_parallel: bool = field(default=False, metadata=_only("torch", "vllm", "sim"))
    """Split a mixture-of-experts model's experts between the instances of a unit."""

    vllm_command: Text = field(default="vllm", metadata=_only("vllm"))
    """The vllm program, which may be in another environment."""

    engine_args: tuple[str, ...] = field(default=(), metadata=_only("vllm"))
    """More flags for `vllm serve`. On the command line, put them last, after `--`."""

    upstream: tuple[str, ...] = field(default=(), metadata=_only("remote"))
    """A server's URL. Repeat it for each server."""

    upstream_kind: UpstreamKind = field(default="auto", metadata=_only("remote"))
    """What the upstreams are. auto asks each, and takes one that it doesn't know for openai."""

    upstream_model: Text | None = field(default=None, metadata=_only("remote"))
    """The model's name on the upstreams. By default MODEL, or the only one that they have."""

    upstream_api_key: Text | None = field(default=None, metadata=_only("remote"), repr=False)
    """The key that the upstreams ask for."""

    upstream_shares_cache: bool = field(default=False, metadata=_only("remote"))
    """Let upstreams reuse a prompt across salts and API keys. Without it, an openai or bladellm
    upstream, which can't be kept from that, serves no salted request."""

    profile: Text | None = field(default=None, metadata=_only("sim"))
    """A profile's file, or instant (serve's default), a10-7b, rtx4090-8b or pro6000-8b."""

    def check(self) -> None:
        """Refuse a setting that belongs to other engines."""
        for setting in fields(self):
            owners = setting.metadata.get("for", (self.engine,))
            if self.engine not in owners and getattr(self, setting.name) != setting.default:
                flag = "--" + setting.name.replace("_", "-")
                what = "What follows `--`" if setting.name == "engine_args" else flag
                raise UsageError(
                    f"{what} is for --engine {' or '.join(owners)}, not {self.engine}."
                )
        self.check_swap()

    def check_swap(self) -> None:
        if self.swap_blocks and self.preemption_mode != "swap":
            raise UsageError("--swap-blocks needs --preemption-mode swap.")

    def with_batching(self, capacity: Capacity, block_bytes: int) -> Capacity:
        """Add what concerns the batcher, which is the same for every engine that has one."""
        swaps = self.preemption_mode == "swap"
        host_blocks = min(_SWAP_BYTES // max(1, block_bytes), _SWAP_POOLS * capacity.blocks)
        share = _SWAP_WATERMARK * swaps if self.watermark is None else self.watermark
        return msgspec.structs.replace(
            capacity,
            host_blocks=(self.swap_blocks or host_blocks) if swaps else 0,
            watermark=int(share * capacity.blocks),
            lookahead_tokens=self.lookahead_tokens,
        )

    def slow_enough_to_watch(self) -> "EngineSettings":
        is_instant = self.engine == "sim" and not self.profile
        return replace(self, profile="a10-7b") if is_instant else self

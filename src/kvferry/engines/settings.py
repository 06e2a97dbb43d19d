from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Literal

import msgspec

from kvferry.config.bounds import PositiveInt, Text
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import Capacity

EngineName = Literal["auto", "torch", "vllm", "remote", "sim"]
UpstreamKind = Literal["auto", "vllm", "sglang", "llama.cpp", "ollama", "bladellm", "openai"]

_SWAP_BYTES = 4 << 30
_SWAP_POOLS = 4
_SWAP_WATERMARK = 0.01


def _only(*engines: str) -> dict[str, object]:
    return {"for": engines}


@dataclass(frozen=True)
class EngineSettings:
    engine: EngineName = "auto"
    """torch runs the model in PyTorch, and vllm in vLLM. auto is vllm where there are a GPU and a
    vllm command, and otherwise torch. remote uses servers that are already running. sim generates
    fake tokens at the speed of a cost profile."""

    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model generates text, or gives embeddings. auto tells from its files."""

    lora_modules: tuple[Text, ...] = field(
        default=(), metadata=_only("torch", "vllm", "sim") | {"nargs": "+"}
    )
    """LoRA adapters in PEFT's format, each as NAME=PATH. A request chooses one by its model."""

    enable_lora: bool = field(default=False, metadata=_only("torch", "vllm", "sim"))
    """Allow adapters to be loaded while serving. --lora-modules implies it."""

    max_loras: PositiveInt = field(default=8, metadata=_only("torch", "vllm", "sim"))
    """How many adapters an instance keeps on its device, and so may have in one batch."""

    max_lora_rank: PositiveInt = field(default=64, metadata=_only("torch", "vllm"))
    """A GPU's memory is set aside for adapters of up to this rank. vllm refuses a higher one."""

    max_model_len: PositiveInt | None = None
    """The maximum tokens in a prompt and its output together. By default the model's limit, unless
    vLLM chooses less or a simulated instance holds less."""

    kv_blocks: PositiveInt | None = None
    """KV cache blocks on each instance. By default what the GPU holds, 1 GB on a CPU, what an
    upstream reports (in blocks of 16 tokens), or the profile's value."""

    max_num_seqs: PositiveInt | None = None
    """The maximum requests in a step. By default 64 on a CPU, 256 on a GPU, or the value of vLLM,
    the upstream or the profile."""

    block_size: PositiveInt | None = field(default=None, metadata=_only("torch", "vllm", "sim"))
    """Tokens in a KV cache block. By default 16, or the value of vLLM or the profile."""

    max_num_batched_tokens: PositiveInt | None = field(
        default=None, metadata=_only("torch", "vllm", "sim")
    )
    """The maximum tokens in a step. By default 256 on a CPU, 2048 on a GPU, or the value of vLLM or
    the profile."""

    preemption_mode: Literal["recompute", "swap"] = field(
        default="recompute", metadata=_only("torch", "sim")
    )
    """What happens to a preempted request's KV cache. swap keeps it in host memory, along with
    evicted prefixes."""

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
    """Speculative tokens a step, drafted from the request's own text. The output is the same."""

    device: Text = field(default="auto", metadata=_only("torch", "vllm"))
    """cpu, cuda, or one GPU such as cuda:1. auto takes the GPUs if there are any."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = field(
        default="auto", metadata=_only("torch", "vllm")
    )
    """The type of the weights. auto is float32 on a CPU, and the model's own on a GPU."""

    tensor_parallel_size: PositiveInt = field(default=1, metadata=_only("vllm"))
    """GPUs for each instance."""

    enable_expert_parallel: bool = field(default=False, metadata=_only("torch", "vllm", "sim"))
    """Split a mixture-of-experts model's experts between the instances of a unit."""

    vllm_command: Text = field(default="vllm", metadata=_only("vllm"))
    """The vllm program, which may be in another environment."""

    engine_args: tuple[str, ...] = field(default=(), metadata=_only("vllm"))
    """More flags for `vllm serve`. On the command line, put them last, after `--`."""

    upstream: tuple[str, ...] = field(default=(), metadata=_only("remote"))
    """The URL of a running server. Repeat the flag for each server. dns+http://NAME:PORT stands for
    every address of that name, and follows it as they change."""

    upstream_kind: UpstreamKind = field(default="auto", metadata=_only("remote"))
    """The upstreams' server software. auto detects it, and treats an unknown one as openai."""

    upstream_model: Text | None = field(default=None, metadata=_only("remote"))
    """The model's name on the upstreams. By default MODEL, or the only one that they have."""

    upstream_api_key: Text | None = field(default=None, metadata=_only("remote"), repr=False)
    """The API key that the upstreams require."""

    upstream_shares_cache: bool = field(default=False, metadata=_only("remote"))
    """Let upstreams share cached prefixes across cache salts and API keys. An openai or bladellm
    upstream can't separate them, so without this it serves no salted request."""

    profile: Text | None = field(default=None, metadata=_only("sim"))
    """A cost profile: a file, instant (serve's default), a10-7b, rtx4090-8b or pro6000-8b."""

    @property
    def takes_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    def check(self) -> None:
        """Refuse a setting that belongs to other engines."""
        engines = ("torch", "vllm") if self.engine == "auto" else (self.engine,)
        for flag, owners in self.given_flags_not_for(*engines).items():
            what = "What follows `--`" if flag == "--engine-args" else flag
            raise UsageError(
                f"{what} is for --engine {' or '.join(owners)}, not {' or '.join(engines)}."
            )
        self.check_swap()

    def given_flags_not_for(self, *engines: str) -> dict[str, tuple[str, ...]]:
        """The flags that were given and that none of them takes, with the engines that do."""
        return {
            "--" + setting.name.replace("_", "-"): owners
            for setting in fields(self)
            if set(engines).isdisjoint(owners := setting.metadata.get("for", engines))
            and getattr(self, setting.name) != setting.default
        }

    def with_engine(self, engine: EngineName) -> "EngineSettings":
        (settings := replace(self, engine=engine)).check()
        return settings

    def check_swap(self) -> None:
        if self.swap_blocks and self.preemption_mode != "swap":
            raise UsageError("--swap-blocks needs --preemption-mode swap.")

    def with_batching(self, capacity: Capacity, block_bytes: int) -> Capacity:
        """Add the swap, watermark, lookahead and LoRA settings to an engine's capacity."""
        swaps = self.preemption_mode == "swap"
        host_blocks = min(_SWAP_BYTES // max(1, block_bytes), _SWAP_POOLS * capacity.blocks)
        share = _SWAP_WATERMARK * swaps if self.watermark is None else self.watermark
        return msgspec.structs.replace(
            capacity,
            host_blocks=(self.swap_blocks or host_blocks) if swaps else 0,
            watermark=int(share * capacity.blocks),
            lookahead_tokens=self.lookahead_tokens,
            max_loras=self.max_loras,
        )

    def slow_enough_to_watch(self) -> "EngineSettings":
        is_instant = self.engine == "sim" and not self.profile
        return replace(self, profile="a10-7b") if is_instant else self

"""The command line and environment of one `vllm serve`."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import LOOPBACK, is_loopback

MODEL_NAME = "kvferry"
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}

_CPU_KV_BYTES = 1 << 30
_CPU_BLOCK_SIZE = 32
"""The least that vLLM's CPU kernels take."""
_MOST_LOADS = 64
_GPU_PREFILL_CHUNK, _CPU_PREFILL_CHUNK = 2048, 256
"""The first is all that vLLM puts in a step on most GPUs. On the largest, it would take 8,192."""
_STEP_FLAGS = {"long-prefill-token-threshold", "no-enable-chunked-prefill"}
_GPU_SHARE = 0.9
_LONGEST_SOCKET_FOLDER = 60
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The only values that its --max-lora-rank takes."""
_POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}

_OURS = (
    "api-key block-size dtype host max-model-len max-num-batched-tokens max-num-seqs port revision "
    "served-model-name tensor-parallel-size tokenizer trust-remote-code no-enable-prefix-caching "
    "reasoning-parser tool-call-parser runner enable-lora lora-modules max-loras max-lora-rank"
)
_RESERVED = {
    **{name: f"Give kvferry its own --{name}, before `--`." for name in _OURS.split()},
    "tp": "Give kvferry its own --tensor-parallel-size, before `--`.",
    "num-gpu-blocks-override": "Give kvferry --kv-blocks, before `--`.",
    "config": "Put its flags in engine_args, where kvferry can check them.",
    **dict.fromkeys(
        ("dp", "data-parallel-size"),
        "Use --instances, or --unit-size with --enable-expert-parallel.",
    ),
    **dict.fromkeys(("pp", "pipeline-parallel-size"), "Use --tensor-parallel-size."),
    **dict.fromkeys(
        (
            "model",
            "uds",
            "headless",
            "ssl-keyfile",
            "ssl-certfile",
            "generation-config",
            "structured-outputs-config",
        ),
        "kvferry decides it.",
    ),
    **dict.fromkeys(
        ("kv-transfer-config", "kv-offloading-size"), "vLLM takes one connector, and that is ours."
    ),
}


@dataclass(frozen=True)
class Command:
    argv: list[str]
    environment: dict[str, str]
    has_our_sampler: bool
    socket: Path
    """The connectors' socket. It lies beside the one for HTTP, and is made before vLLM starts."""
    optional_flags: frozenset[str] = frozenset()
    """Those of `argv` that a version of vLLM may lack, and can do without."""


@dataclass(frozen=True)
class DataParallel:
    rank: int
    size: int
    host: str
    leader: str
    leaders_port: int


def checked_args(given: tuple[str, ...]) -> tuple[str, ...]:
    """In a YAML list, a flag and its value are often one item."""
    args = tuple(
        word
        for arg in given
        for word in (arg.split(maxsplit=1) if re.match(r"-[\w.-]+\s", arg) else [arg])
    )
    for flag in _flags(args):
        for name, way_out in _RESERVED.items():
            if name == flag or (len(flag) > 2 and name.startswith(flag)):  # It takes abbreviations.
                raise UsageError(f"vLLM's --{flag} can't be passed on. {way_out}")
    return args


def check_plan(plan: Plan) -> None:
    """Refuse what vLLM can't do, or would silently do otherwise."""
    if plan.settings.max_lora_rank > _LORA_RANKS[-1]:
        raise UsageError(f"vLLM takes a --max-lora-rank of at most {_LORA_RANKS[-1]}.")
    if plan.pooling and (mode := " and ".join(plan.pooling.modes)) not in _POOLING_TYPES:
        raise UsageError(f"{plan.model.name} pools by {mode}, and vLLM can't. Use --engine torch.")


def make_command(
    plan: Plan,
    assignment: DeviceAssignment,
    folder: Path,
    ranks: DataParallel | None = None,
    *,
    with_connector: bool = True,
) -> Command:
    settings, given = plan.settings, _flags(plan.settings.engine_args)
    socket = folder / "connector"
    connector = {
        "kv_connector": "Connector",
        "kv_connector_module_path": "kvferry.engines.vllm.connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"socket": str(socket)},
    }
    flags = {
        "uds": folder / "http",
        "served-model-name": MODEL_NAME,
        "tokenizer": plan.vocabulary and plan.vocabulary.folder,
        "generation-config": "vllm",  # The gateway has applied the model's defaults.
        "kv-transfer-config": with_connector and json.dumps(connector),
        "structured-outputs-config": json.dumps({"backend": "guidance"}),
        "tensor-parallel-size": settings.tensor_parallel_size,
        "dtype": settings.dtype,
        "max-model-len": settings.max_model_len or "auto",
        "block-size": settings.block_size,
        "max-num-seqs": settings.max_num_seqs,
        "max-num-batched-tokens": settings.max_num_batched_tokens,
        # vLLM keeps one block for itself.
        "num-gpu-blocks-override": settings.kv_blocks and settings.kv_blocks + 1,
    }
    if pooling := plan.pooling:
        (mode,) = pooling.modes
        pooler = {"pooling_type": _POOLING_TYPES[mode], "use_activation": pooling.is_normalized}
        flags |= {"runner": "pooling", "pooler-config": json.dumps(pooler)}
    if settings.takes_adapters:
        # On a CPU, the base model takes the place of one more: see `Adapters`.
        flags["max-loras"] = settings.max_loras + (not assignment.gpus)
        flags["max-lora-rank"] = next(n for n in _LORA_RANKS if n >= settings.max_lora_rank)
    if ranks:
        flags |= {
            "data-parallel-size": ranks.size,
            "data-parallel-rank": str(ranks.rank),
            "data-parallel-address": ranks.leader,
            "data-parallel-rpc-port": ranks.leaders_port,
        }
    is_speculative = any(flag.startswith(("spec-", "specu")) or flag == "sc" for flag in given)
    environment = _environment(folder, ranks.host if ranks else LOOPBACK, downloads=is_speculative)
    # This opens a route that reads any path. Only our user can reach the socket that serves it.
    environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = str(int(settings.takes_adapters))
    is_0_32 = str(plan.version).startswith("0.32.")
    if not assignment.gpus:
        flags["dtype"] = "float32" if settings.dtype == "auto" else settings.dtype
        flags["block-size"] = settings.block_size or _CPU_BLOCK_SIZE
        flags["kv-cache-memory-bytes"] = _CPU_KV_BYTES
        environment.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one process fewer
        if is_0_32:
            environment.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
    elif assignment.sharers > 1:
        flags["gpu-memory-utilization"] = round(_GPU_SHARE / assignment.sharers, 3)
    # The V1 runner samples from a generator, which can't be continued; V2 needs no help.
    has_our_sampler = environment.get("VLLM_USE_V2_MODEL_RUNNER") == "0" and not (
        pooling or is_speculative or any(flag.startswith("logits-processors") for flag in given)
    )
    if has_our_sampler:
        flags["logits-processors"] = "kvferry.engines.vllm.sampler:Sampler"
    optional = [
        "--disable-uvicorn-access-log",
        # Otherwise it sets memory aside for images, which the gateway refuses.
        *["--language-model-only"] * ("no-language-model-only" not in given),
    ]
    if with_connector and not is_0_32 and "max-num-inflight-kv-loads" not in given:
        # Without a limit, a prefetch waits for a place in the batch.
        optional.append(f"--max-num-inflight-kv-loads={_MOST_LOADS}")
    chunk = _GPU_PREFILL_CHUNK if assignment.gpus else _CPU_PREFILL_CHUNK
    has_own_steps = settings.max_num_batched_tokens or _STEP_FLAGS.intersection(given)
    if not (has_own_steps or pooling) and plan.max_model_len > chunk:  # vLLM refuses a longer one.
        # So that a long prompt doesn't stall the streams beside it.
        optional.append(f"--long-prefill-token-threshold={chunk}")
    argv = [
        *(settings.vllm_command, "serve", plan.model.folder, *optional),
        *["--trust-remote-code"] * plan.model.has_code,
        *["--enable-lora"] * settings.takes_adapters,
        *["--enable-expert-parallel"] * settings.enable_expert_parallel,
        *(f"--{flag}={value}" for flag, value in flags.items() if value and flag not in given),
        *settings.engine_args,
    ]
    return Command(argv, environment, has_our_sampler, socket, frozenset(optional))


def _flags(args: tuple[str, ...]) -> list[str]:
    """The flags' names, however vLLM lets them be spelt."""
    found = (re.match(r"--?([a-z][\w-]*)", arg) for arg in args)
    return [match[1].replace("_", "-") for match in found if match]


def _environment(folder: Path, host: str, *, downloads: bool) -> dict[str, str]:
    """kvferry fetches the model itself, so vLLM `downloads` only a draft model."""
    defaults = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": host, **OFFLINE}
    if downloads:
        del defaults["HF_HUB_OFFLINE"]
    if is_loopback(host):
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if len(str(folder)) <= _LONGEST_SOCKET_FOLDER:
        defaults["VLLM_RPC_BASE_PATH"] = str(folder)
    environment = defaults | dict(os.environ)
    environment.pop("VLLM_API_KEY", None)
    # With expandable segments, vLLM refuses every connector. torch reads either variable.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = environment.pop(name, "").split(",")
        if kept := ",".join(one for one in options if "expandable_segments" not in one):
            environment[name] = kept
    # vLLM's environment gets kvferry alone, and none of the libraries that lie beside it.
    if not (plugins := folder / "plugins").exists():  # It does if vLLM is started again.
        plugins.mkdir()
        (plugins / "kvferry").symlink_to(Path(__file__).parents[2])
    paths = (str(plugins), environment.get("PYTHONPATH"))
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

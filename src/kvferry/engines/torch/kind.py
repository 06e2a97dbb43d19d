"""Planning and loading the torch engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import torch

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Rank, scratch_chunk
from kvferry.engines.torch.devices import assign_devices, bind_thread
from kvferry.engines.torch.engine import TorchEngine
from kvferry.engines.torch.experts import check_experts, share_experts
from kvferry.engines.torch.grammars import grammar_compiler
from kvferry.engines.torch.layers.layout import CacheLayout
from kvferry.engines.torch.linear.layers import speed_up
from kvferry.engines.torch.lora import adapter_bytes
from kvferry.engines.torch.memory import KvMemory, block_bytes
from kvferry.engines.torch.support import is_mxfp4, supported_config, supported_layers
from kvferry.engines.torch.weights import load_network, map_network
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import block_hashes
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import EVERY_ABILITY, Capacity, SamplingParams

_KV_LAYOUT = "block, slot, k/v, head, token, dimension; windows by slot; snapshots by page"
"""With the model's config, it fixes where each layer's bytes are."""
_DEFAULT_BLOCK_SIZE = 16
_CPU_KV_BYTES = 1 << 30
_GPU_SHARE = 0.85
"""The share of a GPU's memory for weights, adapters and blocks. The rest is for activations."""


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    config = supported_config(model)
    text = config.get_text_config()
    limit = text.max_position_embeddings
    if (settings.max_model_len or 0) > limit:
        raise UsageError(
            f"--max-model-len is {settings.max_model_len}, but {model.name} takes {limit} at most."
        )
    if settings.enable_expert_parallel:
        check_experts(model.name, config)
    length = settings.max_model_len or limit
    plan = Plan(model, settings, [], text.vocab_size, length, vocabulary=vocabulary)
    plan = plan.on_devices(lambda n: assign_devices(settings.device, n, cluster_gpus), instances)
    if settings.dtype == "auto":
        stored = torch.bfloat16 if is_mxfp4(model) else config.dtype or text.dtype
        own = {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(stored)
        dtype = own if own and plan.assignments[0].gpus else "float32"
        settings = replace(settings, dtype=dtype)  # type: ignore[arg-type]
    return replace(plan, settings=settings)


def fingerprint(plan: Plan) -> str:
    model, settings = plan.model, plan.settings
    block_size = settings.block_size or _DEFAULT_BLOCK_SIZE
    return block_hashes.fingerprint(
        "torch", model.weights_digest(), model.config, settings.dtype, _KV_LAYOUT, block_size
    )


def load(plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None) -> TorchEngine:
    settings, config = plan.settings, supported_config(plan.model)
    device, dtype = torch.device(assignment.devices[0]), getattr(torch, settings.dtype)
    on_cpu = device.type == "cpu"
    bind_thread(device)
    # cuDNN's attention builds a plan for every new length of keys.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if rank:
        check_experts(plan.model.name, config, rank.size)
    network = (map_network if on_cpu or rank else load_network)(plan.model, config, dtype)
    if on_cpu:
        speed_up(network)
    block_size = settings.block_size or _DEFAULT_BLOCK_SIZE
    layout = CacheLayout(supported_layers(plan.model, network), block_size, dtype)
    exchange = share_experts(network, rank) if rank else None
    network.to(device)

    shape = layout.block_shape
    size = block_bytes(shape, dtype)
    set_aside = 0
    if settings.takes_adapters and not on_cpu:
        set_aside = settings.max_loras * adapter_bytes(network, settings.max_lora_rank)
    blocks = settings.kv_blocks or (
        (_CPU_KV_BYTES if on_cpu else _gpu_kv_bytes(assignment) - set_aside) // size
    )
    if blocks < 1:
        other = ", or a lower --max-loras or --max-lora-rank" if set_aside else ""
        raise UsageError(f"{assignment} has no room for a block. Try fewer --instances{other}.")
    with _allocating(blocks * size, str(assignment), "--kv-blocks"):
        memory = KvMemory(blocks, shape, dtype, device, shared=True)
    memory.kv.zero_()  # Paging it in during a migration would cost the neighbours several steps.

    # On a CPU a prompt token costs milliseconds, and the whole batch waits for it.
    step_tokens = settings.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(settings.max_num_seqs or (64 if on_cpu else 256), step_tokens)
    compile_grammar = grammar_compiler(plan)
    abilities = EVERY_ABILITY if compile_grammar else EVERY_ABILITY - {"grammar"}
    capacity = Capacity(
        blocks, block_size, size, sequences, step_tokens, abilities=abilities, groups=layout.groups
    )
    if not capacity.longest:
        raise UsageError(
            f"A request to {plan.model.name} takes at least {capacity.blocks_for(1)} blocks, "
            f"and {assignment} has {blocks}. Raise --kv-blocks."
        )
    capacity = settings.with_batching(capacity, size)
    with _allocating(capacity.host_blocks * size, "this machine", "--swap-blocks"):
        host = KvMemory(capacity.host_blocks, shape, dtype, torch.device("cpu"), pinned=not on_cpu)
    engine = TorchEngine(network, layout, memory, host, compile_grammar, capacity, exchange)
    # The first step pages the weights in. Let no request wait for that.
    with engine.lora_layers.finding():
        engine.step([scratch_chunk(capacity, [0], 0, 1, SamplingParams(max_tokens=1), count())])
    return engine


@contextmanager
def _allocating(size: int, place: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, RuntimeError):
        raise UsageError(
            f"Its blocks take {size / 1e9:.1f} GB, which {place} doesn't have. Lower {flag}."
        ) from None


def _gpu_kv_bytes(assignment: DeviceAssignment) -> int:
    free, total = torch.cuda.mem_get_info(device := assignment.devices[0])
    own_share = total * _GPU_SHARE / assignment.sharers - torch.cuda.memory_reserved(device)
    return int(min(own_share, free - total * (1 - _GPU_SHARE)))

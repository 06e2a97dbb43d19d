"""Planning and loading the torch engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from kvferry.engines.plan import Plan, Seat
from kvferry.engines.settings import EngineSettings
from kvferry.engines.torch.engine import TorchEngine
from kvferry.engines.torch.experts import check_experts, share_experts
from kvferry.engines.torch.guides import guide_maker
from kvferry.engines.torch.memory import KvMemory, block_bytes, block_shape
from kvferry.engines.torch.seats import choose_seats, spare_seats
from kvferry.engines.torch.support import supported_config
from kvferry.engines.torch.weights import load_network, map_network, move_network
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import keys
from kvferry.protocol.engine import Chunk, Rank
from kvferry.protocol.errors import UsageError
from kvferry.protocol.terms import EVERY_ABILITY, Capacity, Sampling

_KV_LAYOUT = "block, layer, k/v, head, token, dimension"
_DEFAULT_BLOCK_SIZE = 16
_CPU_KV_BYTES = 1 << 30
_GPU_SHARE = 0.85
"""Of a GPU's memory, for weights and blocks. The rest is left for a step's activations."""


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    config = supported_config(model)
    limit = config.max_position_embeddings
    if (settings.max_model_len or 0) > limit:
        raise UsageError(
            f"--max-model-len is {settings.max_model_len}, but {model.name} takes {limit} at most."
        )
    if settings.enable_expert_parallel:
        check_experts(model.name, config)
    seats = choose_seats(settings.device, instances, cluster_gpus)
    if settings.dtype == "auto":
        own = {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(config.dtype)
        dtype = own if own and seats[0].devices != ("cpu",) else "float32"
        settings = replace(settings, dtype=dtype)  # type: ignore[arg-type]
    model.fetch_weights()
    length = settings.max_model_len or limit
    return Plan(
        model,
        settings,
        seats,
        config.vocab_size,
        length,
        vocabulary=vocabulary,
        has_weights=True,
        spare_seats=spare_seats(settings.device, seats, cluster_gpus),
    )


def fingerprint(plan: Plan) -> str:
    model, settings = plan.model, plan.settings
    block_size = settings.block_size or _DEFAULT_BLOCK_SIZE
    return keys.fingerprint(
        "torch", model.weights_digest(), model.config, settings.dtype, _KV_LAYOUT, block_size
    )


def load(plan: Plan, seat: Seat, rank: Rank | None = None) -> TorchEngine:
    settings, config = plan.settings, supported_config(plan.model)
    device, dtype = torch.device(seat.devices[0]), getattr(torch, settings.dtype)
    on_cpu = device.type == "cpu"
    exchange = None
    if rank:
        check_experts(plan.model.name, config, rank.size)
        exchange = share_experts(network := map_network(plan.model, config, dtype), rank)
        network = move_network(network, device)
    else:
        network = load_network(plan.model, config, dtype, device)

    block_size = settings.block_size or _DEFAULT_BLOCK_SIZE
    shape = block_shape(config, block_size)
    size = block_bytes(shape, dtype)
    blocks = settings.kv_blocks or (_CPU_KV_BYTES if on_cpu else _gpu_kv_bytes(seat)) // size
    if blocks < 1:
        raise UsageError(f"{seat} has no room for a block. Try fewer --instances.")
    with _allocating(blocks * size, str(seat), "--kv-blocks"):
        memory = KvMemory(blocks, shape, dtype, device, shared=True)
    memory.kv.zero_()  # Paging it in during a migration would cost the neighbours several steps.

    # On a CPU a prompt token costs milliseconds, and the whole batch waits for it.
    step_tokens = settings.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(settings.max_num_seqs or (64 if on_cpu else 256), step_tokens)
    assert plan.vocabulary
    make_guide = guide_maker(plan.vocabulary, plan.vocab_size)
    abilities = EVERY_ABILITY if make_guide else EVERY_ABILITY - {"grammar"}
    capacity = settings.with_batching(
        Capacity(blocks, block_size, size, sequences, step_tokens, abilities=abilities), size
    )
    with _allocating(capacity.host_blocks * size, "this machine", "--swap-blocks"):
        host = KvMemory(capacity.host_blocks, shape, dtype, torch.device("cpu"), pinned=not on_cpu)
    engine = TorchEngine(network, memory, host, make_guide, capacity, exchange)
    # The first step pages the weights in. Let no request wait for that.
    engine.step([Chunk([0], 0, 1, [0], 1, Sampling(max_tokens=1))])
    return engine


@contextmanager
def _allocating(size: int, place: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, RuntimeError):
        raise UsageError(
            f"Its blocks take {size / 1e9:.1f} GB, which {place} doesn't have. Lower {flag}."
        ) from None


def _gpu_kv_bytes(seat: Seat) -> int:
    free, total = torch.cuda.mem_get_info(seat.devices[0])
    own_share = total * _GPU_SHARE / seat.sharers - torch.cuda.memory_reserved(seat.devices[0])
    return int(min(own_share, free - total * (1 - _GPU_SHARE)))

"""Planning and loading an embedding model on the torch engine."""

from dataclasses import replace

import torch

from kvferry.engines.embedding.engine import EmbeddingEngine
from kvferry.engines.embedding.network import EmbeddingNetwork, encoder_config
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Rank
from kvferry.engines.torch.devices import assign_devices
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import block_hashes
from kvferry.protocol.errors import UsageError, blaming_input


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    config, plan = encoder_config(model), Plan.of(model, settings, vocabulary)
    if (limit := model.positions) and plan.max_model_len > limit:
        source = "--max-model-len" if settings.max_model_len else "Its max_seq_length"
        raise UsageError(
            f"{source} is {plan.max_model_len}, but {model.name} takes {limit} at most. "
            f"Give this model --max-model-len {limit}."
        )
    plan = plan.on_devices(lambda n: assign_devices(settings.device, n, cluster_gpus), instances)
    if settings.dtype != "auto":
        return plan
    own = {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(config.dtype)
    dtype = own if own and plan.assignments[0].gpus else "float32"
    return replace(plan, settings=replace(plan.settings, dtype=dtype))  # type: ignore[arg-type]


def fingerprint(plan: Plan) -> str:
    model = plan.model
    return block_hashes.fingerprint(
        "torch", model.weights_digest(), model.config, plan.settings.dtype, plan.pooling
    )


def load(plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None) -> EmbeddingEngine:
    assert plan.pooling
    settings, device = plan.settings, torch.device(assignment.devices[0])
    # cuDNN's attention builds a plan for every new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    network = EmbeddingNetwork(plan.model, plan.pooling, device, getattr(torch, settings.dtype))
    # The first batch pages the weights in. Let no request wait for that.
    with blaming_input(f"The torch engine can't run {plan.model.name} as an embedding model."):
        size = network.embed([[0]]).shape[1]
    if size != plan.pooling.size:
        raise UsageError(
            f"{plan.model.name} gives {size} dimensions, but its files say {plan.pooling.size}."
        )
    on_cpu = device.type == "cpu"
    sequences = settings.max_num_seqs or (64 if on_cpu else 256)
    batch_tokens = settings.max_num_batched_tokens or (2048 if on_cpu else 16384)
    return EmbeddingEngine(network.embed, plan.max_model_len, sequences, batch_tokens)

"""The torch engine on the device, against transformers on the CPU."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvferry.engines.step_engine import SamplerInput
from kvferry.engines.torch.sampling import scores
from kvferry.models.adapter import find_adapter
from kvferry.models.model import find_model
from kvferry.protocol.types import SamplingParams
from tests.harness.adapters import save_adapter
from tests.harness.by_hand import ScatteredPool, Text, assert_mixed_batches_match, load_torch_engine
from tests.harness.torch_world import TorchWorld
from tests.models import HYBRID, assert_greedy, save_tiny

FAMILIES = ["llama", "gemma2", *HYBRID]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny(folder, request.param)


def load(folder, device, **fields):
    engine = load_torch_engine(folder, device=str(device), **fields)
    engine.for_gpu = True
    return engine


def test_float32_gives_the_logits_of_transformers(model, device):
    folder, stock = model
    assert_mixed_batches_match(load(folder, device, kv_blocks=512), stock, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-3), ("float16", 0.1)])
def test_an_adapter_gives_the_logits_of_peft(dtype, atol, device, tmp_path):
    stock = save_tiny(tmp_path)
    own = save_adapter(stock, tmp_path / "a")
    engine = load(tmp_path, device, kv_blocks=512, dtype=dtype)
    weights = engine.load_adapter(
        find_adapter("a", str(tmp_path / "a"), find_model(str(tmp_path)), "")
    )
    assert_mixed_batches_match(
        engine, [own, stock, own], [weights, None, weights], atol=atol, rtol=0
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_16_bits_stray_about_as_far_as_they_do_in_transformers(name, dtype, device, tmp_path):
    # Every token goes to every expert, or rounding would change which ones it goes to.
    stock = save_tiny(tmp_path, name, initializer_range=0.1, num_experts_per_tok=4)
    engine = load(tmp_path, device, kv_blocks=512, dtype=dtype)
    rounded = type(stock).from_pretrained(tmp_path, dtype=dtype, attn_implementation="eager")
    tokens = torch.arange(200)[None]
    with torch.no_grad():
        error = float((rounded(tokens).logits - stock(tokens).logits).abs().max())
    assert_mixed_batches_match(engine, stock, atol=2 * error, rtol=0)


def test_a_migration_and_a_kill_change_nothing(model, device):
    folder, stock = model
    world = TorchWorld(folder, device=str(device))
    state = world.running(output_tokens=40)
    assert world.move(state).computed_tokens <= 8
    world.node(state.current.instance).kill()
    world.finish(state)
    assert_greedy(state.output, state.request.prompt, stock)


def test_a_swap_changes_nothing(model, device):
    folder, stock = model
    small = {"kv_blocks": 72, "preemption_mode": "swap", "max_num_batched_tokens": 8}
    world = TorchWorld(folder, "a", device=str(device), **small)
    world.finish(*(states := [world.submit(20, 70) for _ in range(4)]))
    assert any(state.swaps for state in states)
    for state in states:
        assert_greedy(state.output, state.request.prompt, stock)


def test_many_threads_copy_blocks_at_once(device, tmp_path):
    save_tiny(tmp_path)
    memory = load(tmp_path, device, kv_blocks=512).memory

    def survives(block):
        data = bytearray(random.Random(block).randbytes(memory.block_bytes))
        memory.write(block, memoryview(data))
        return memory.read(block) == data

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(survives, range(512)))


def test_a_seed_samples_the_same_as_on_a_cpu(device):
    logits = 3 * torch.randn(300, 5000, generator=torch.Generator().manual_seed(0))
    fields = {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    samples = [SamplerInput([n, 7, 7], 1, SamplingParams(9, seed=n, **fields)) for n in range(300)]
    there = scores(logits.to(device, copy=True), samples).argmax(1).cpu()
    assert there.equal(scores(logits, samples).argmax(1))


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_speed(name, device, tmp_path, figures):
    """Also that a step of many long sequences agrees with a step of one of them."""
    on_gpu = device.type == "cuda"
    sequences, length = (256, 2000) if on_gpu else (8, 200)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128} if on_gpu else {}
    save_tiny(tmp_path, name, initializer_range=0.02, max_position_embeddings=4096, **sizes)
    blocks = sequences * (length // 4 + 200 * on_gpu + 50)
    engine = load(tmp_path, device, kv_blocks=blocks, block_size=16, dtype="bfloat16")
    pool = ScatteredPool(engine)
    texts = [Text(pool, length, seed) for seed in range(sequences)]

    def tokens_per_s(steps):
        engine.step(steps[0])
        began = time.perf_counter()
        for batch in steps[1:]:
            engine.step(batch)
        tokens = sum(chunk.end - chunk.start for batch in steps[1:] for chunk in batch)
        return tokens / (time.perf_counter() - began)

    prefill = tokens_per_s([[text.chunk(0, length - 1)] for text in texts])
    batch = [text.chunk(length - 1, length) for text in texts]
    one, many = tokens_per_s([batch[:1]] * 20), tokens_per_s([batch] * 20)
    figures.append(
        f"{name}, {length} tokens of context: {prefill:,.0f} tokens a second in prefill, "
        f"{one:,.0f} decoding one sequence, {many:,.0f} decoding {sequences}"
    )
    alone, together = engine.logits(batch[-1:])[0], engine.logits(batch)[-1]
    assert (alone - together).float().norm() < 0.05 * alone.float().norm()

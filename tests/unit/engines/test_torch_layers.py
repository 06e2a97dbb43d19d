"""Each kind of layer against transformers' own, as a CPU runs it and as a GPU does."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from kvferry.engines.torch import kind, sampling
from kvferry.engines.torch.layers import prefill, tiled
from kvferry.protocol.cache_groups import Recurrent, SlidingWindow
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import SamplingParams
from tests.harness.by_hand import Operators, ScatteredPool, Text, assert_mixed_batches_match
from tests.models import HYBRID, TINY, save_tiny

GEMMA_4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("name", TINY)
def test_a_mixed_batch_gives_the_logits_of_the_stock_model(name, tmp_path, load_engine):
    stock, engine = save_tiny(tmp_path, name), load_engine(tmp_path, kv_blocks=512)
    for engine.for_gpu in False, True:
        assert_mixed_batches_match(engine, stock, **CLOSE)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "gpt-oss"])
def test_contexts_too_long_to_take_at_once_give_the_same(name, tmp_path, load_engine, monkeypatch):
    monkeypatch.setattr(prefill, "_MOST_SCORES", 1000)
    monkeypatch.setattr(tiled, "_GATHERED_BYTES", 1000)
    stock, engine = save_tiny(tmp_path, name), load_engine(tmp_path, kv_blocks=512)
    for engine.for_gpu in False, True:
        assert_mixed_batches_match(engine, stock, **CLOSE)


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen3.5"])
def test_16_bits_stay_close_to_the_stock_model(name, tmp_path, load_engine):
    stock = save_tiny(tmp_path, name)
    engine = load_engine(tmp_path, kv_blocks=512, dtype="float16")
    assert_mixed_batches_match(engine, stock, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("gemma3", (SlidingWindow(2, 11),)),
        ("mistral", ()),
        ("lfm2", (Recurrent(2),)),
        ("qwen3.5", (Recurrent(4),)),
    ],
)
def test_the_groups_follow_from_the_layers(name, groups, tmp_path, load_engine):
    save_tiny(tmp_path, name)
    assert load_engine(tmp_path).capacity.groups == groups


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_rebuilding_the_groups_leaves_filled_blocks_alone(name, tmp_path, load_engine):
    stock, engine = save_tiny(tmp_path, name), load_engine(tmp_path, kv_blocks=128)
    text, kv = Text(ScatteredPool(engine), 30), engine.memory.kv
    engine.logits([text.chunk(0, 24)])
    kv[text.blocks[:6]] *= 1 + 2**-22  # so that writing them again would show
    shared = kv[text.blocks[:6]]
    text.entries = [{} for _ in text.entries]
    for start, end in (0, 20), (20, 21), (21, 30):
        ours = engine.logits([text.chunk(start, end, filled=24)])
    assert kv[text.blocks[:6]].equal(shared)
    torch.testing.assert_close(ours, stock(torch.tensor([text.tokens])).logits[:, -1], **CLOSE)


EVERY_FIELD = SamplingParams(
    9,
    top_k=20,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias=((5, 1.0),),
    min_tokens=99,
    stop_token_ids=frozenset({2}),
    logprobs=2,
)


@pytest.mark.parametrize("name", ["llama", *HYBRID])
def test_a_gpu_decodes_256_sequences_with_the_operators_of_one(
    name, tmp_path, load_engine, monkeypatch
):
    monkeypatch.setattr(kind, "speed_up", lambda *_: None)
    monkeypatch.setitem(sampling._NOISY_ROWS, "cpu", sampling._NOISY_ROWS["cuda"])
    save_tiny(tmp_path, name)
    engine = load_engine(tmp_path, kv_blocks=15000)
    engine.for_gpu, pool = True, ScatteredPool(engine)
    engine.memory.kv.zero_()

    def operators(sequences):
        batch = []
        for length in (20 + 7 * n % 90 for n in range(sequences)):
            (text := Text(pool, length, sampling=EVERY_FIELD)).chunk(0, length - 1)
            batch.append(text.chunk(length - 1, length))
        with Operators() as noted:
            assert all(len(output.tokens) == 1 for output in engine.step(batch))
        return Counter(noted.names)

    assert operators(1) == operators(256)


@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_a_prefill_makes_nothing_as_large_as_chunk_times_context(
    name, tmp_path, load_engine, monkeypatch
):
    monkeypatch.setattr(prefill, "_MOST_SCORES", 2**17)
    save_tiny(tmp_path, name)
    engine = load_engine(tmp_path, kv_blocks=2100)
    (text := Text(ScatteredPool(engine), 4000)).chunk(0, 3800)
    with Operators() as noted:
        engine.logits([text.chunk(3800, 4000)])
    assert noted.largest <= 2**17 < 200 * 4000


def test_mxfp4_experts_are_expanded_as_transformers_does(tmp_path, load_engine):
    save_tiny(tmp_path, "gpt-oss")
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(122, 125, shape, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    assert_mixed_batches_match(load_engine(tmp_path, kv_blocks=512), stock, **CLOSE)


def test_an_image_encoder_takes_no_memory(tmp_path, load_engine):
    stock = save_tiny(tmp_path, "gemma3 with images")
    names = {name for name, _ in load_engine(tmp_path)._network.named_parameters()}
    assert any("vision" in name for name, _ in stock.named_parameters())
    assert not any("vision" in name for name in names)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "Gemma3Attention isn't causal"),
        ("bert", {}, "isn't causal"),
        ("diffllama", {}, "DiffLlamaAttention runs twice"),
        ("doge", {}, "DogeAttention has a mask of its own"),
        ("minimax", {"num_local_experts": 2}, "unknown kind looks across tokens"),
        ("stablelm", {}, "doesn't pass keywords on"),
        ("xglm", {"ffn_dim": 8}, "no attention layer"),
        ("gemma4_text", GEMMA_4, "differ in the number or size of heads"),
    ],
)
def test_a_layer_that_would_be_run_wrongly_is_refused(name, fields, cause, tmp_path, load_engine):
    save_tiny(tmp_path, name, **fields)
    with pytest.raises(UsageError, match=cause):
        load_engine(tmp_path)


def test_a_pool_without_room_for_two_snapshots_is_refused(tmp_path, load_engine):
    save_tiny(tmp_path, "qwen3.5")
    with pytest.raises(UsageError, match=r"at least 9 blocks.*--kv-blocks"):
        load_engine(tmp_path, kv_blocks=8)


def test_experts_of_another_form_arent_split(tmp_path, plan_for):
    save_tiny(tmp_path, "gpt-oss")
    with pytest.raises(UsageError, match="can't split the experts"):
        plan_for(tmp_path, enable_expert_parallel=True)

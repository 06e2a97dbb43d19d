"""Adapters on the torch engine, against PEFT's own output."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvferry.engines.torch.lora import adapter_bytes
from kvferry.models.adapter import WEIGHTS_FILE, find_adapter
from kvferry.models.model import find_model
from kvferry.protocol.errors import UsageError
from tests.harness.adapters import save_adapter
from tests.harness.by_hand import Operators, ScatteredPool, Text, assert_mixed_batches_match
from tests.harness.torch_world import TorchWorld
from tests.models import assert_greedy, save_tiny

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
ENDS = {"target_modules": ["embed_tokens", "o_proj", "lm_head"]}
FAMILIES = [
    *("llama", "gpt2", "gemma3", "lfm2", "qwen3.5", "gpt-oss", "qwen3_next"),
    *("gemma3 with images", "qwen3.5 with images"),
]


@pytest.fixture
def adapt(tmp_path):
    def adapt(stock, name, **config):
        own = save_adapter(stock, tmp_path / name, len(name), **config)
        return own, find_adapter(name, str(tmp_path / name), find_model(str(tmp_path)), "")

    return adapt


def assert_match_in_one_batch(engine, stock, first, second, **tolerance):
    adapters = [engine.load_adapter(first[1]), None, engine.load_adapter(second[1])]
    assert_mixed_batches_match(engine, [first[0], stock, second[0]], adapters, **tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_adapters_and_the_base_share_a_batch(family, tmp_path, load_engine, adapt):
    stock, engine = save_tiny(tmp_path, family), load_engine(tmp_path, kv_blocks=512)
    # In a model with experts, PEFT takes the names of an MLP's layers for the experts' too.
    has_experts = any("experts" in name for name, _ in stock.named_parameters())
    targets = r".*attn\.\w*proj\w*" if has_experts else "all-linear"
    ends = ["wte", "lm_head"] if family == "gpt2" else ENDS["target_modules"]
    adapters = (
        adapt(stock, "all", target_modules=targets),
        adapt(stock, "ends", target_modules=ends),
    )
    assert_match_in_one_batch(engine, stock, *adapters, **CLOSE)


def test_the_options_of_real_adapters(tmp_path, load_engine, adapt):
    stock = save_tiny(tmp_path, "phi3", pad_token_id=0, tie_word_embeddings=True)
    patterns = {"rank_pattern": {"o_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"qkv_proj": 3}}
    first = adapt(stock, "patterns", use_rslora=True, lora_alpha=5.5, **patterns)
    fused = {"target_modules": ["gate_up_proj", "embed_tokens"], "ensure_weight_tying": True}
    second = adapt(stock, "one layer", layers_to_transform=[1], **fused)
    assert_match_in_one_batch(load_engine(tmp_path, kv_blocks=512), stock, first, second, **CLOSE)
    narrow = load_engine(tmp_path, kv_blocks=512, dtype="float16")
    assert_match_in_one_batch(narrow, stock, first, second, atol=0.1, rtol=0)


def test_a_draft_has_its_adapter_and_a_later_base_step_does_no_more(tmp_path, load_engine, adapt):
    stock, engine = save_tiny(tmp_path), load_engine(tmp_path)
    own, adapter = adapt(stock, "ends", **ENDS)
    plain, text = (Text(pool, 9, seed) for pool in [ScatteredPool(engine)] for seed in (0, 1))
    with Operators() as before:
        engine.logits([plain.chunk(0, 9)])
    drafting = replace(text.chunk(0, 6), draft=tuple(text.tokens[6:]))
    drafting = replace(drafting, adapter=engine.load_adapter(adapter))
    ours = engine.logits([plain.chunk(0, 9), drafting])[1:]
    torch.testing.assert_close(ours, own(torch.tensor([text.tokens])).logits[0, 5:], **CLOSE)
    with Operators() as after:
        engine.logits([plain.chunk(0, 9)])
    assert after.names == before.names


def edit_weights(folder, edit):
    tensors = load_file(folder / WEIGHTS_FILE)
    save_file(dict(edit(key, t.clone()) for key, t in tensors.items()), folder / WEIGHTS_FILE)
    return find_adapter(folder.name, str(folder), find_model(str(folder.parent)), "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embeddings_may_be_rounded_but_not_changed_and_weights_are_finite(dtype, tmp_path, adapt):
    adapt(save_tiny(tmp_path, tie_word_embeddings=True), "a", **ENDS)
    saved = (file := tmp_path / "a" / WEIGHTS_FILE).read_bytes()
    assert edit_weights(tmp_path / "a", lambda k, t: (k, t.to(dtype)))
    for part, value, words in [
        ("lm_head.base_layer", 9, "weight for lm_head that isn't the model's"),
        ("o_proj.lora_A", torch.nan, "o_proj has weights that aren't finite"),
        ("lm_head.lora_B", -torch.inf, "lm_head has weights that aren't finite"),
    ]:

        def spoil(key, tensor, part=part, value=value):
            if part in key:
                tensor[-1, -1] = value
            return key, tensor.to(dtype)

        file.write_bytes(saved)
        with pytest.raises(UsageError, match=words):
            edit_weights(tmp_path / "a", spoil)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda k, t: (k, t + ("base_layer" in k)), "weight for lm_head that isn't the model's"),
        (lambda k, t: (k.replace("self_attn", "other"), t), "other.o_proj is none"),
    ],
)
def test_the_engine_refuses_what_the_files_didnt_show(edit, words, tmp_path, load_engine, adapt):
    adapt(save_tiny(tmp_path), "bad", **ENDS)
    engine = load_engine(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    adapter = edit_weights(tmp_path / "bad", edit)
    with pytest.raises(UsageError, match=words):
        engine.load_adapter(adapter)


def test_the_room_for_an_adapter_is_what_one_of_every_layer_takes(tmp_path, load_engine, adapt):
    stock = save_tiny(tmp_path)
    _, adapter = adapt(stock, "all", r=3, target_modules=".*(_proj|embed_tokens|lm_head)")
    factors = load_engine(tmp_path).load_adapter(adapter).factors.values()
    assert adapter_bytes(stock, 3) == sum(a.nbytes + b.nbytes for a, b in factors)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_answers_are_pefts_own_after_a_migration_and_a_kill(family, tmp_path, adapt):
    stock = save_tiny(tmp_path, family)
    models = [(stock, None), adapt(stock, "a"), adapt(stock, "other")]
    world, prompt = TorchWorld(tmp_path, max_num_batched_tokens=32), list(range(10, 60))
    states = [world.running(0, 60, prompt=prompt, adapter=adapter) for _, adapter in models]
    assert [state.cached_tokens for state in states] == [0, 0, 0]
    assert world.move(states[1]).computed_tokens <= 8
    world.node(states[2].current.instance).kill()
    world.finish(*states)
    assert states[2].attempts[-1].reason == "crash"
    assert len({tuple(state.output) for state in states}) == 3
    for state, (own, _) in zip(states, models, strict=True):
        assert_greedy(state.output, prompt, own)

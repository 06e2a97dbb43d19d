import json
import math
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvferry.engines.plan import engine_kind
from kvferry.engines.step_engine import Chunk, SamplerInput
from kvferry.engines.torch import kind
from kvferry.engines.torch.sampling import scores
from kvferry.protocol.block_hashes import HashChain, root_hash
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import EVERY_ABILITY, SamplingParams
from tests.models import assert_equal_but_for_a_near_tie, generate, save_tiny


def greedy(engine, prompt, count, **sampling):
    tokens, start = list(prompt), 0
    for _ in range(count):
        settings = SamplingParams(count, temperature=0, **sampling)
        chunk = Chunk(tokens, start, len(tokens), list(range(64)), len(prompt), settings)
        start = len(tokens)
        tokens += engine.step([chunk])[0].tokens
    return tokens[len(prompt) :]


def test_a_real_gpt2_with_a_repetition_penalty_equals_generate(load_engine):
    name, prompt = "distilbert/distilgpt2", [464, 26450, 12606, 262]
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours = greedy(load_engine(name), prompt, 20, repetition_penalty=1.3)
    theirs = generate(stock, prompt, 20, repetition_penalty=1.3)
    assert_equal_but_for_a_near_tie(ours, theirs, prompt, stock, repetition_penalty=1.3)


def test_bfloat16_stays_close_to_the_stock_model(tmp_path, load_engine):
    save_tiny(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    engine, prompt = load_engine(tmp_path, dtype="bfloat16"), list(range(20))
    engine.logits([Chunk(prompt, 0, 19, list(range(5)), 20, SamplingParams(1))])
    ours = engine.logits([Chunk(prompt, 19, 20, list(range(5)), 20, SamplingParams(1))])[0]
    torch.testing.assert_close(ours, stock(torch.tensor([prompt])).logits[0, -1], atol=0.1, rtol=0)
    assert len(engine.memory.read(0)) == 2 * 2 * 2 * 4 * 8 * 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "vit", "architectures": []}, "vit, doesn't generate"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused_by_name(tmp_path, plan_for, change, named):
    save_tiny(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UsageError, match=named):
        plan_for(tmp_path)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"device": "tpu"}, "--device"),
        ({"max_model_len": 257}, "256 at most"),
        ({"kv_blocks": 2**45}, "--kv-blocks"),
        ({"preemption_mode": "swap", "swap_blocks": 2**45}, "--swap-blocks"),
    ],
)
def test_settings_that_cant_work_are_refused_by_name(tmp_path, load_engine, fields, named):
    save_tiny(tmp_path)
    with pytest.raises(UsageError, match=named):
        load_engine(tmp_path, **fields)


def test_missing_weights_are_refused_rather_than_made_up(tmp_path, load_engine):
    save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"model\.norm\.weight"):
        load_engine(tmp_path)


def test_new_weights_in_the_same_folder_are_a_new_model(tmp_path, plan_for, load_engine):
    seen = []
    for seed in (0, 1):
        stock = save_tiny(tmp_path, seed=seed)
        assert greedy(load_engine(tmp_path), [5, 6], 4) == generate(stock, [5, 6], 4)
        seen += [kind.fingerprint(plan_for(tmp_path, dtype=d)) for d in ("float32", "bfloat16")]
    assert len(set(seen)) == 4


def test_a_cache_that_cant_be_written_costs_only_memory(tmp_path, load_engine):
    stock = save_tiny(tmp_path)
    (tmp_path / "cache").write_text("a file is in the way")
    assert greedy(load_engine(tmp_path), [5, 6], 4) == generate(stock, [5, 6], 4)


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 2}, [0.5, 0.25, 0, 0]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.5, 0.25, 0, 0]),
        ({"top_k": 9}, [0.5, 0.25, 0.15, 0.1]),
        ({"logit_bias": ((3, math.log(5)),)}, [0.5, 0.25, 0.15, 0.5]),
        ({"min_p": 0.4}, [0.5, 0.25, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_that_was_asked_for(fields, weights):
    samples = 3000
    logits = torch.tensor([0.5, 0.25, 0.15, 0.1]).log().repeat(samples, 1)
    sampling = SamplingParams(1, seed=7, **fields)
    sampled = scores(
        logits, [SamplerInput([0] * position, 0, sampling) for position in range(samples)]
    )
    counts = Counter(sampled.argmax(1).tolist())
    for token, weight in enumerate(weights):
        expected = pytest.approx(weight / sum(weights), abs=0.025 if weight else 0)
        assert counts[token] / samples == expected


def test_a_batch_keeps_for_each_row_the_tokens_that_transformers_would():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    shapes = [(0, 0.99, 0), (500, 1, 0), (0, 1, 0), (40, 0.9, 0), (0, 0.3, 0), (900, 0.95, 0.05)]
    logits = torch.randn(len(shapes), 2000, generator=torch.Generator().manual_seed(0))
    samples = [
        SamplerInput([], 0, SamplingParams(1, top_k=k, top_p=p, min_p=least))
        for k, p, least in shapes
    ]
    together = scores(logits.clone(), samples)
    for row, (top_k, top_p, min_p) in enumerate(shapes):
        theirs = logits[row][None]
        for warp in (
            TopKLogitsWarper(top_k or 2000),
            TopPLogitsWarper(top_p),
            MinPLogitsWarper(min_p),
        ):
            theirs = warp(None, theirs)
        assert together[row].isfinite().equal(theirs[0].isfinite())
        torch.testing.assert_close(scores(logits[[row]], [samples[row]])[0], together[row])


def test_the_extremes_that_the_api_admits_neither_crash_a_step_nor_touch_a_neighbour():
    extremes = {
        "temperature": (0, 1e-5, 2),
        "top_p": (0, 5e-324, 1),
        "top_k": (-1, 1, 2**53),
        "min_p": (5e-324, 1),
        "repetition_penalty": (0.01, 100),
        "logit_bias": (((1, 100), (2, -100)),),
        "frequency_penalty": (-2,),
        "seed": (2**64 - 1,),
        "min_tokens": (9,),
        "stop_token_ids": (frozenset({1}), frozenset(range(300))),
    }
    plain = SamplerInput([1, 2], 1, SamplingParams(9, seed=3, top_p=0.9))
    logits = 10 * torch.randn(300, generator=torch.Generator().manual_seed(0))
    alone = scores(logits.repeat(1, 1), [plain]).argmax()
    for values in product(*extremes.values()):
        sampling = SamplingParams(9, **dict(zip(extremes, values, strict=True)))
        extreme, neighbour = scores(logits.repeat(2, 1), [SamplerInput([1, 2], 1, sampling), plain])
        assert neighbour.argmax() == alone
        if len(sampling.stop_token_ids) < len(logits):
            assert extreme.max().isfinite(), sampling


def test_presence_and_frequency_count_the_output_and_repetition_the_prompt_too():
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 2}
    sample = SamplerInput([0, 1, 2, 2], 1, SamplingParams(1, temperature=0, **penalties))
    assert scores(torch.tensor([[4.0, -1, 4, 4]]), [sample]).tolist() == [[2, -2.75, 1, 4]]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_lone_token_gives_the_logits_of_the_stock_model(tmp_path, load_engine, request, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    stock = save_tiny(tmp_path, "qwen2", layer_types=["full_attention"] * 2)
    torch.nn.init.normal_(stock.model.layers[0].self_attn.v_proj.bias)
    stock.save_pretrained(tmp_path)
    ours = load_engine(tmp_path).logits([Chunk([5], 0, 1, [0], 1, SamplingParams(1))])
    torch.testing.assert_close(ours, stock(torch.tensor([[5]])).logits[0], atol=1e-4, rtol=1e-4)


def test_the_fast_linear_layers_are_in_use_where_torch_has_them(tmp_path, load_engine):
    save_tiny(tmp_path)
    engine = load_engine(tmp_path)
    with torch.profiler.profile() as profile:
        greedy(engine, [5, 6], 2)
    used = {event.name for event in profile.events()}
    assert ("mkldnn::_linear_pointwise" in used) == torch.backends.mkldnn.is_available()


def test_a_tokenizer_that_llguidance_cant_read_costs_only_grammars(tmp_path, load_engine):
    from tokenizers import SentencePieceBPETokenizer

    save_tiny(tmp_path)
    SentencePieceBPETokenizer({"<unk>": 0}, []).save(str(tmp_path / "tokenizer.json"))
    assert EVERY_ABILITY - load_engine(tmp_path).capacity.abilities == {"grammar"}


def test_two_models_two_dtypes_or_two_salts_have_no_hash_in_common(tmp_path, plan_for):
    save_tiny(tmp_path / "one", seed=1), save_tiny(tmp_path / "other", seed=2)

    def hashes(model, dtype="float32", salt=None):
        plan = plan_for(tmp_path / model, dtype=dtype)
        root = root_hash(engine_kind(plan.settings).fingerprint(plan), salt, None)
        return set(map(HashChain(root, list(range(40)), 4).full, range(10)))

    assert hashes("one") == hashes("one")
    # The two 16-bit types have blocks of one size, so only their hashes tell them apart.
    variants = [hashes("one"), hashes("other"), hashes("one", salt="s")]
    variants += [hashes("one", "float16"), hashes("one", "bfloat16")]
    assert len(set().union(*variants)) == 50

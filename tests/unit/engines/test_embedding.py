"""From text to a vector without a server, against sentence-transformers."""

import asyncio
import json

import numpy
import pytest

from kvferry.engines.embedding.engine import EmbeddingEngine, next_batch
from kvferry.engines.plan import Plan, engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.engines.stream_engine import Job
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.generation_request import EmbeddingRequest
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.models.embedding_inputs import EmbeddingInputs
from kvferry.models.model import find_model
from kvferry.models.pooling import find_pooling
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.errors import EngineError, RefusalError, UsageError
from kvferry.protocol.types import SamplingParams
from tests.harness.embeddings import reference, save_embedding_model, save_modules, write_json
from tests.models import SMOL

TEXTS = ["A", " Two [SEP] ÉTÉS<|im_end|> ", "日本語 and 🙂, in a Longer Text", "Cut me. " * 40]
DENSE = {"in_features": 32, "out_features": 24, "bias": True}
PLAIN_DENSE = {
    "in_features": 24,
    "out_features": 8,
    "bias": False,
    "activation_function": "torch.nn.modules.linear.Identity",
}


def job(tokens):
    return Job(b"", tokens, len(tokens), SamplingParams(1))


async def embed_one(engine, tokens):
    events = []
    await engine.generate(job(tokens), events.append)
    return numpy.frombuffer(events[-1].embedding, "<f4")


def planned(folder, **settings):
    model, settings = find_model(str(folder)), EngineSettings("torch", device="cpu", **settings)
    tokenizer = Tokenizer(model, ModelSettings(model.name))
    return engine_kind(settings).plan(model, settings, 1, tokenizer.vocabulary), tokenizer


def embedded(folder):
    plan, tokenizer = planned(folder)
    inputs = EmbeddingInputs(plan, tokenizer, tokenizer.settings)
    request = EmbeddingRequest(prompt=TEXTS, truncate_prompt_tokens=-1)
    engine = engine_kind(plan.settings).load(plan, plan.assignments[0])

    async def embed_all():
        await engine.open("")
        prompts = inputs.prompts(request, plan.max_model_len)
        return await asyncio.gather(*(embed_one(engine, tokens) for tokens in prompts))

    return numpy.stack(asyncio.run(embed_all()))


def assert_same_as_reference(folder):
    numpy.testing.assert_allclose(embedded(folder), reference(folder).encode(TEXTS), atol=2e-5)


@pytest.mark.parametrize(
    "model",
    [
        {"family": "bert", "modes": ["cls_token"], "dense": [DENSE, PLAIN_DENSE]},
        {"family": "mpnet", "modes": ["max_tokens", "mean_sqrt_len_tokens"], "normalize": False},
        {"family": "t5", "modes": ["weightedmean_tokens", "mean_tokens"]},
    ],
    ids=lambda model: model["family"],
)
def test_an_encoder_equals_sentence_transformers(tmp_path, model):
    assert_same_as_reference(save_embedding_model(tmp_path, **model))


def test_so_does_a_decoder_with_a_default_prompt_and_lower_case(tmp_path):
    save_embedding_model(tmp_path, "qwen3", ["lasttoken"], do_lower_case=True)
    prompts = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    assert_same_as_reference(tmp_path)


def test_so_does_a_model_as_its_newest_version_saves_it_or_without_its_files(tmp_path):
    old, new = save_embedding_model(tmp_path / "old", dense=[DENSE]), tmp_path / "new"
    reference(old).save(str(new), create_model_card=False)
    assert_same_as_reference(new)
    (new / "modules.json").unlink()
    assert_same_as_reference(new)


def test_the_fingerprint_covers_the_pooling_and_the_dense_weights(tmp_path):
    def fingerprint():
        plan, _ = planned(tmp_path)
        return engine_kind(plan.settings).fingerprint(plan)

    save_embedding_model(tmp_path, dense=[DENSE])
    seen = [fingerprint(), fingerprint()]
    write_json(
        tmp_path / "1_Pooling/config.json", {"embedding_dimension": 32, "pooling_mode": "max"}
    )
    seen.append(fingerprint())
    weights = tmp_path / "2_Dense/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert len({*seen, fingerprint()}) == 3


@pytest.mark.parametrize(
    ("config", "runner", "modes"),
    [
        ({"architectures": ["BertModel"]}, "auto", ("mean",)),
        ({"architectures": ["BertModel"]}, "generate", None),
        ({"architectures": ["GPT2LMHeadModel"]}, "auto", None),
        ({"architectures": ["ChatGLMModel"], "auto_map": {}}, "auto", None),
        ({"architectures": ["Qwen2_5OmniModel"]}, "auto", None),
        ({"architectures": ["LlamaForCausalLM"]}, "auto", None),
        ({"architectures": ["LlamaForCausalLM"]}, "pooling", ("lasttoken",)),
        ({}, "auto", None),
    ],
)
def test_without_modules_the_architecture_and_the_runner_decide(tmp_path, config, runner, modes):
    write_json(tmp_path / "config.json", config | {"hidden_size": 8})
    pooling = find_pooling(find_model(str(tmp_path)), runner)
    assert (pooling and pooling.modes) == modes


def test_a_model_with_a_generation_config_generates_whatever_its_class_is_named(tmp_path):
    write_json(tmp_path / "config.json", {"architectures": ["TalkingModel"], "hidden_size": 8})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 2})
    assert not find_pooling(find_model(str(tmp_path)), "auto")


def test_a_causal_model_with_modules_generates_unless_they_pool(tmp_path):
    write_json(tmp_path / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 2})
    save_modules(tmp_path, "LogitScore")
    assert not find_pooling(find_model(str(tmp_path)), "auto")
    save_modules(tmp_path, "Pooling")
    write_json(tmp_path / "1_Pooling/config.json", {"embedding_dimension": 8})
    assert find_pooling(find_model(str(tmp_path)), "auto").size == 8


@pytest.mark.parametrize(
    ("modules", "file", "content", "words"),
    [
        (["Pooling", "LSTM"], "x.json", {}, "modules are Transformer, Pooling, LSTM"),
        (["own.Pooling"], "x.json", {}, "own.Pooling"),
        (["Pooling", "Dense"], "x.json", {}, "2_Dense/config.json is missing or wrong"),
        (["Pooling"], "1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        (["Pooling"], "config_sentence_transformers.json", {"truncate_dim": 4}, "truncate_dim"),
        (["Pooling"], "config_sentence_transformers.json", {"default_prompt_name": "q"}, "'q'"),
        (["Pooling"], "modules.json", {}, "isn't a list of modules"),
        (["Pooling"], "modules.json", [{"type": "x", "path": "../x"}], "outside the model's"),
    ],
)
def test_what_cant_be_followed_is_refused_by_name(tmp_path, modules, file, content, words):
    save_modules(tmp_path, *modules)
    write_json(tmp_path / "1_Pooling/config.json", {"embedding_dimension": 8})
    write_json(tmp_path / file, content)
    with pytest.raises(UsageError, match=words):
        find_pooling(find_model(str(tmp_path)), "auto")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_its_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    save_modules(tmp_path, "Pooling", "Normalize")
    write_json(tmp_path / "1_Pooling/config.json", {"embedding_dimension": 8})
    expected = find_pooling(find_model(str(tmp_path)), "auto")
    for file in tmp_path.rglob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent="\t")
        file.write_text(f"{text} \n", encoding, newline="\r\n")
    assert find_pooling(find_model(str(tmp_path)), "auto") == expected


@pytest.mark.parametrize(("pool_tokens", "kept"), [(99, 64), (64, 64), (40, 39)])
def test_an_input_is_cut_to_what_the_scheduler_will_place(tokenizer, pool_tokens, kept):
    settings = EngineSettings(runner="pooling", max_model_len=64)
    plan = Plan.of(find_model(SMOL), settings, tokenizer.vocabulary)
    inputs = InputProcessor(plan, tokenizer, tokenizer.settings)
    request = EmbeddingRequest(prompt=[7] * 100, truncate_prompt_tokens=-1)
    (made,), _ = inputs.requests("id", request, pool_tokens, SchemaCheck())
    assert len(made.prompt) == kept


def test_a_batch_has_the_oldest_job_and_little_padding():
    def lengths(waiting, most_tokens=1000):
        batch = next_batch([job([0] * length) for length in waiting], most_tokens)
        return [len(one.tokens) for one in batch]

    assert lengths([10, 300, 12, 290, 9]) == [10, 9, 12]
    assert lengths([300, 10, 280, 290, 295]) == [300, 295, 290]
    assert lengths([5000, 10]) == [5000]


def test_a_vector_that_overflows_fails_its_job_and_a_failed_batch_the_engine():
    async def run():
        engine = EmbeddingEngine(lambda batch: numpy.array([[(numpy.inf,)[batch[0][0]]]]), 8, 1, 8)
        await engine.open("")
        with pytest.raises(RefusalError, match="--dtype float32"):
            await embed_one(engine, [0])
        await engine.probe()
        with pytest.raises(EngineError, match="IndexError"):
            await embed_one(engine, [1])
        with pytest.raises(EngineError):
            await engine.probe()

    asyncio.run(run())

"""`/v1/embeddings` on live servers: a real model for the numbers, and a made-up one for limits."""

import json
import random
import signal

import numpy
import pytest

from tests.harness.embeddings import MINILM, reference
from tests.harness.in_process import InProcessServer
from tests.harness.roles import copy_smol
from tests.harness.server import raw_post, wait_for

TEXTS = ["The ferry leaves at nine.", "", "Crème BRÛLÉE [SEP] 日本語 🙂", " spaced \n out "]


@pytest.fixture(scope="module")
def minilm():
    """A frozen instance stays a member until it is killed."""
    inherited = "--enable-lora", "--preemption-mode", "swap", "--kv-blocks", 4
    flags = "--engine", "torch", "--device", "cpu", "--heartbeat-timeout-s", 200
    with InProcessServer(*flags, *inherited, model=MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def stock():
    return reference(MINILM)


@pytest.fixture(scope="module")
def sim(tmp_path_factory):
    """A token takes a millisecond, and the queue holds much less than the largest request."""
    profile = tmp_path_factory.mktemp("profile") / "profile.json"
    profile.write_text(json.dumps({"prefill_token_ms": 1, "max_num_batched_tokens": 64}))
    flags = "--engine", "sim", "--runner", "pooling", "--profile", profile, "--matryoshka"
    with InProcessServer(*flags, "--max-queued", 100, "--instances", 1) as server:
        yield server


def vectors(server, input, **options):
    reply = server.openai.embeddings.create(model=server.model, input=input, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return numpy.array([item.embedding for item in reply.data])


def assert_close(actual, expected):
    numpy.testing.assert_allclose(actual, expected, atol=2e-6)


def test_every_form_of_input_and_output_equals_sentence_transformers(minilm, stock):
    expected, ids = stock.encode(TEXTS), stock.tokenizer(TEXTS)["input_ids"]
    assert_close(vectors(minilm, TEXTS), expected)  # The client asks for base64.
    assert_close(vectors(minilm, TEXTS, encoding_format="float", dimensions=384), expected)
    assert_close(vectors(minilm, ids), expected)
    assert_close(vectors(minilm, TEXTS[0]), expected[:1])
    assert_close(vectors(minilm, ids[0]), expected[:1])
    reply = minilm.openai.embeddings.create(model=MINILM, input=TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    assert reply.model == MINILM
    assert "WARNING" not in minilm.log


def test_a_long_text_is_cut_as_sentence_transformers_cuts_it_if_the_client_asks(minilm, stock):
    def cut(text, tokens):
        return vectors(minilm, text, extra_body={"truncate_prompt_tokens": tokens})

    text = "one two three " * 100
    assert_close(cut(text * 1000, -1), stock.encode([text]))
    assert_close(cut(text, 4), stock.encode(["one two"]))


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "Input 0 is empty"),
        ("embeddings", {"input": [[5], []]}, "Input 1 is empty"),
        ("embeddings", {"input": ["a", 5]}, "mixes token ids"),
        ("embeddings", {"input": [[30522]]}, "token id 30522"),
        ("embeddings", {"input": ["a"] * 2049}, "over 2048"),
        ("embeddings", {"input": ["a", "b " * 255]}, "256 tokens. Input 1 has at least 257"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "at least 3"),
        ("embeddings", {"input": "a", "dimensions": 64}, "--matryoshka"),
        ("embeddings", {"input": "a", "dimensions": 385}, "only 384"),
        ("embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("embeddings", {"input": "a", "use_activation": False}, "always scaled"),
        ("completions", {"prompt": "a"}, "serves only /v1/embeddings"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "serves only"),
    ],
)
def test_bad_input_names_its_cause(minilm, path, body, words):
    response = minilm.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_kill_changes_no_embedding(minilm, stock):
    words, draw = list(stock.tokenizer.get_vocab()), random.Random(0)
    words = sorted(filter(str.isalpha, words))
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 40))) for _ in range(100)]
    frozen = min(minilm.instances())
    minilm.signal(frozen, signal.SIGSTOP)  # So it is sure to hold some of them when it dies.
    reply = minilm.in_background(vectors, minilm, texts)
    wait_for(lambda: frozen in str(minilm.get("requests")))
    minilm.signal(frozen, signal.SIGKILL)
    assert_close(reply.result(), stock.encode(texts))
    assert minilm.metrics()["migrations_total completed crash"] > 0


def test_fewer_dimensions_are_the_first_ones_at_unit_length(sim):
    (whole,), (short,) = vectors(sim, "a"), vectors(sim, "a", dimensions=8)
    assert_close(short, whole[:8] / numpy.linalg.norm(whole[:8]))


@pytest.mark.parametrize("field", ["use_activation", "normalize"])
def test_a_wish_for_unit_length_has_to_agree_with_the_model(sim, field):
    def status(**body):
        return sim.http.post("/v1/embeddings", json={"input": "a", **body}).status_code

    assert (status(**{field: False}), status(**{field: True})) == (200, 400)
    assert status(**{field: True}, dimensions=8) == 200


def test_the_largest_request_keeps_its_order_and_leaves_room_in_the_queue(sim):
    large = sim.in_background(vectors, sim, [[token] for token in range(2048)])
    wait_for(lambda: sim.get("requests")["requests"] or large.done())
    assert len(sim.get("requests")["requests"]) <= 64
    assert_close(vectors(sim, [[0], [1000], [2047]]), large.result()[[0, 1000, 2047]])


def test_a_client_that_leaves_stops_the_work(sim):
    with sim.connect(raw_post("/v1/embeddings", {"input": [[7] * 200] * 2048})):  # for 7 minutes
        wait_for(lambda: sim.get("requests")["requests"])
    wait_for(lambda: not sim.get("requests")["requests"], within_s=60)
    sim.wait_until_idle(1)
    assert vectors(sim, "a").shape == (1, 576)


def test_through_a_rollout_each_call_is_answered_by_one_version(sim, tmp_path):
    def embed():
        return vectors(sim, [[token] * 5 for token in range(200)]).tobytes()

    answers, path = [old := embed()], f"models/{sim.model}/rollout"
    rollout = sim.in_background(sim.post, path, model=str(copy_smol(tmp_path / "new")))
    while not rollout.done():
        answers.append(embed())
    rollout.result().raise_for_status()
    assert (new := embed()) != old
    assert all(answer in (old, new) for answer in answers)

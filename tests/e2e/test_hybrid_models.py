"""Whole servers of tiny models with sliding windows and with recurrent state."""

import random
import signal

import pytest

from tests.families import FAMILIES
from tests.harness.server import Server
from tests.models import assert_greedy, save_tiny

BLOCK_SIZE = 16


@pytest.fixture(scope="module", params=["gemma3 with images", "qwen3.5 with images"])
def server(request, tmp_path_factory):
    model, tokenizer = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("tokenizer")
    size = len(FAMILIES["qwen3.5"].save(tokenizer))
    network = save_tiny(model, request.param, max_position_embeddings=4096, vocab_size=size)
    flags = "--tokenizer", tokenizer, "--device", "cpu", "--kv-blocks", 2000
    with Server(*flags, model=model) as server:
        server.network = network
        yield server


def test_a_second_turn_reuses_the_first_prompt_though_the_template_rewrites_its_end(server):
    def chat(*messages):
        body = {"messages": messages, "max_tokens": 20, "ignore_eos": True, "temperature": 0}
        reply = server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        prompt = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        assert reply.json()["usage"]["prompt_tokens"] == len(prompt)
        return prompt, reply.json()

    question = {"role": "user", "content": "".join(random.Random(0).choices("0123456789", k=2100))}
    before, _ = chat(question)
    answer = {"role": "assistant", "content": "Digits.", "reasoning_content": "Hm."}
    prompt, second = chat(question, answer, {"role": "user", "content": "Which?"})
    assert len(before) >= 2000
    assert prompt[: len(before)] != before
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 0.9 * len(before)
    assert_greedy(second["choices"][0]["token_ids"], prompt, server.network)


def test_an_answer_survives_a_migration_and_a_kill(server):
    prompt = random.Random(0).choices(range(3, 200), k=300)
    stream = server.stream(prompt=prompt, max_tokens=600, ignore_eos=True).until(3)
    assert server.post(f"requests/{stream.id}/migrate").status_code == 200
    moved = stream.summary["attempts"][-1]
    server.signal(moved["instance"], signal.SIGKILL)
    attempts = stream.finished().summary["attempts"]
    assert [attempt["reason"] for attempt in attempts] == ["dispatch", "manual", "crash"]
    assert attempts[1]["computed_tokens"] <= 2 * BLOCK_SIZE < attempts[1]["reused_tokens"]
    assert len(stream.tokens) == 600
    assert_greedy(stream.tokens, prompt, server.network)

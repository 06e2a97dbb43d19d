"""Two real llama-server processes behind `--engine remote`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conformance import RealConformance
from tests.harness.server import kvferry
from tests.harness.upstream import KillsTheUpstream, Upstream, remote
from tests.llama.features import POOLING, QUESTION, STORY, RealFeatures, ask_upstream, assert_embeds
from tests.models import assert_equal_but_for_a_near_tie, generate

PROGRAM = shutil.which("llama-server") or Path(__file__).parents[2] / ".venv-llama/bin/llama-server"
FLAGS = "--host 127.0.0.1 --offline -t 1 -c 4096 -np 4 -ctk f32 -ctv f32 -fa off --api-key secret"


def llama_server(model, *flags):
    command = [PROGRAM, "-m", model, *FLAGS.split(), *flags]
    return Upstream(lambda port: [*command, "--port", port], stderr=subprocess.DEVNULL)


class TestNative(KillsTheUpstream, RealConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, smol_gguf):
        upstreams = [llama_server(smol_gguf, "--metrics"), llama_server(smol_gguf)]
        with remote(upstreams, "--upstream-api-key", "secret") as server:
            yield server

    def test_its_limits_and_metrics_are_found(self, server, abilities):
        assert server.openai.models.list().data[0].max_model_len == 1024
        # It doesn't say whether its four slots share those tokens.
        assert [one["blocks_total"] for one in server.instances().values()] == [1024 // 16] * 2
        assert "load is from its metrics" in server.log
        assert "load is from our own count" in server.log

    def test_greedy_output_is_that_of_transformers(self, server, body, stock):
        expected = generate(stock, body["prompt"], self.length)
        assert_equal_but_for_a_near_tie(server.tokens(**body), expected, body["prompt"], stock)

    def test_characters_that_span_tokens_arrive_whole(self, server, abilities, stock, tokenizer):
        prompt = tokenizer.encode("渡し船🚢 " * 6, special_tokens=False)
        (choice,) = server.complete(prompt=prompt, max_tokens=30)["choices"]
        expected = generate(stock, prompt, 30)
        assert any("\N{REPLACEMENT CHARACTER}" in tokenizer.decode([t]) for t in expected[:10])
        assert choice["text"] == tokenizer.decode(expected).rstrip("\N{REPLACEMENT CHARACTER}")

    def test_a_frequency_penalty_counts_only_the_answer(self, server, body):
        """So the first token is the same with it, although the prompt is full of that token."""
        body |= {"prompt": "one two three " * 9 + "one", "max_tokens": 1}
        assert server.tokens(**body, frequency_penalty=2) == server.tokens(**body)

    def test_json_isnt_moved_by_choice_and_a_stream_of_it_outlives_a_kill(self, server, abilities):
        schema = {"type": "array", "items": {"type": "integer"}, "minItems": 3, "maxItems": 50}
        format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        prompt = f"{list(range(20))}\n" * 3
        stream = server.stream(prompt=prompt, max_tokens=150, response_format=format).until(4)
        assert server.post(f"requests/{stream.id}/migrate").status_code == 409
        self.kill(server, stream.summary["instance"])
        assert stream.finished().summary["attempts"][-1]["reason"] == "crash"
        assert (json.loads(stream.text), stream.finish) == (list(range(20)), "stop")

    def test_a_chat_ends_by_itself(self, server, abilities):
        messages = [{"role": "user", "content": "What is 2+2?"}]
        reply = server.openai.chat.completions.create(
            model=server.model, messages=messages, temperature=0
        )
        assert reply.choices[0].finish_reason == "stop"
        assert "4" in reply.choices[0].message.content

    @pytest.mark.parametrize(
        ("model", "key", "named"),
        [
            ("distilbert/distilgpt2", "secret", "another tokenizer"),
            (None, "wrong", "--upstream-api-key"),
        ],
    )
    def test_a_mismatch_is_refused_at_start(self, server, model, key, named):
        flags = ["--port", "0", "--engine", "remote", "--upstream", next(iter(server.upstreams))]
        result = kvferry("serve", model or server.model, *flags, "--upstream-api-key", key)
        assert result.returncode == 2
        assert named in result.stderr.splitlines()[-1]


class TestFeatures(RealFeatures):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, smol_gguf):
        upstream = llama_server(smol_gguf, "--kv-unified")  # as it is without -np
        with remote([upstream], "--upstream-api-key", "secret") as server:
            yield server

    def reused(self, server, prompt, salt):
        usage = server.complete(prompt=prompt, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_are_the_upstreams_even_for_what_another_client_sent(smol_gguf):
    with remote([llama_server(smol_gguf)], "--upstream-api-key", "secret") as server:
        ask = {"messages": [{"role": "system", "content": STORY}, *QUESTION], "max_tokens": 1}
        own = [ask_upstream(server, "/v1/chat/completions", **ask) for _ in range(2)][-1]
        usage = server.openai.chat.completions.create(model=server.model, **ask).usage
        assert usage.prompt_tokens_details.cached_tokens == own["timings"]["cache_n"] > 100


def test_as_any_openai_server_it_is_continued_by_text(smol_gguf):
    upstreams = [llama_server(smol_gguf), llama_server(smol_gguf)]
    with remote(upstreams, "--upstream-api-key", "secret", "--upstream-kind", "openai") as server:
        assert "It leaves special tokens out of its text" in server.log
        body = {"prompt": "Count to thirty: one, two, three, four,", "max_tokens": 40}
        stream = server.stream(**body).until(3)
        server.upstreams[server.instances()[stream.summary["instance"]]["upstream"]].__exit__()
        assert stream.finished().summary["attempts"][-1]["reason"] == "crash"
        assert stream.text == server.complete(**body)["choices"][0]["text"]
        assert "ten, eleven" in stream.text
        assert server.complete(**body, top_k=1, temperature=1)["choices"][0]["text"] == stream.text
        # It has another name for this one, and ignores ours.
        refusal = server.http.post("/v1/completions", json=body | {"repetition_penalty": 1.5})
        assert "doesn't support repetition_penalty" in refusal.text


def test_bench_engine_races_llama_cpp(smol_gguf):
    flags = "--requests", "2", "--rounds", "1", "--json", "--llama-command", PROGRAM
    result = kvferry("bench", "engine", "--gguf", smol_gguf, *flags)
    assert result.returncode == 0, result.stderr
    for race in json.loads(result.stdout)["races"]:
        assert race["tokens_per_s"].keys() == {"kvferry", "generate", "llama.cpp"}


def test_embeddings_are_the_models_own(embedder, tokenizer):
    upstream = llama_server(embedder.gguf, "--embeddings")
    flags = "--upstream-api-key", "secret", *POOLING
    with remote([upstream], *flags, model=embedder.folder) as server:
        assert_embeds(server, embedder.network, tokenizer)

"""The inference routes, on the sim engine."""

import json
import shutil
from pathlib import Path

import httpx
import openai
import pytest

from kvferry.models.model import find_model
from tests.features import TOOLS, Call
from tests.harness.in_process import InProcessServer
from tests.harness.server import wait_for
from tests.models import SMOL

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(sim_flags):
    flags = "--served-model-name", "ferry", "--max-model-len", 20000, "--max-body-bytes", 500000
    with InProcessServer(*sim_flags, *flags, "--min-priority", -1) as server:
        yield server
        server.wait_until_idle()


def test_models_health_and_ready(server):
    assert [model.id for model in server.openai.models.list()] == ["ferry"]
    assert server.openai.models.retrieve("ferry").max_model_len == 1024 * 16
    assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]


def test_a_streamed_chat_equals_the_whole_one(server):
    ask = {"model": "ferry", "messages": CHAT, "seed": -5, "max_tokens": 40}
    whole = server.openai.chat.completions.create(**ask)
    *chunks, usage = server.openai.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks if c.choices[0].finish_reason] == ["length"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 40)
    assert usage.usage.total_tokens == whole.usage.total_tokens


def test_every_chunk_has_the_usage_so_far_on_request(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [7] * 9, "max_tokens": 5, "stream": True, "stream_options": options}
    *events, _done = server.http.post("/v1/completions", json=body).text.strip().split("\n\n")
    usages = [json.loads(event.removeprefix("data: "))["usage"] for event in events]
    counts = [usage["completion_tokens"] for usage in usages]
    assert {usage["prompt_tokens"] for usage in usages} == {9}
    assert (len(counts), counts[-1]) == (6, 5)
    assert all(count >= number for number, count in enumerate(counts[:5], 1))


def test_a_prompt_may_be_text_or_token_ids(server, tokenizer):
    ids = tokenizer.encode("A ferry", special_tokens=True)
    answers = [server.tokens(prompt=prompt) for prompt in ("A ferry", ["A ferry"], ids, [ids])]
    assert answers == [answers[0]] * 4
    reply = server.openai.completions.create(model="ferry", prompt=ids, temperature=0)
    assert reply.choices[0].text == tokenizer.decode(answers[0])
    assert reply.usage.completion_tokens == 16


def test_what_clients_really_send_is_accepted(server):
    def text(**body):
        response = server.http.post("/v1/chat/completions", json={"temperature": 0} | body)
        return response.raise_for_status().json()["choices"][0]["message"]["content"]

    plain = text(messages=[{"role": "system", "content": "Be brief"}, *CHAT], max_tokens=5)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *CHAT]
    neutral = {"n": 1, "stop": None, "tools": [], "logprobs": False, "presence_penalty": 0.0}
    extras = {"user": "u", "top_k": -1, "max_tokens": 99, "max_completion_tokens": 5}
    assert text(messages=parts, **neutral, **extras) == plain


OPTIONAL = """model n temperature top_p top_k min_p seed stop stream stream_options user
    presence_penalty frequency_penalty repetition_penalty logit_bias logprobs top_logprobs
    max_completion_tokens min_tokens stop_token_ids ignore_eos priority cache_salt response_format
    tools tool_choice parallel_tool_calls functions function_call reasoning_effort modalities audio
    prediction metadata store service_tier web_search_options best_of echo suffix"""


def test_null_stands_for_any_optional_field(server):
    def choices(path, **body):
        response = server.http.post(f"/v1/{path}", json=body | {"seed": 1, "max_tokens": 3})
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    nulls = dict.fromkeys(OPTIONAL.split())
    assert choices("completions", prompt="a", **nulls) == choices("completions", prompt="a")
    turns = [*CHAT, {"role": "assistant", "content": "Hi"}, *CHAT]
    # What comes of sending a client library's own message objects back.
    unset = dict.fromkeys(["name", "tool_calls", "function_call", "refusal", "annotations"])
    nulls["stream_options"] = {"include_usage": None}
    dumped = choices("chat/completions", messages=[turn | unset for turn in turns], **nulls)
    assert dumped == choices("chat/completions", messages=turns)


def test_clients_that_give_the_same_id_get_their_own_answers(server):
    def ask(prompt):
        body = {"prompt": prompt, "max_tokens": 50, "temperature": 0, "ignore_eos": True}
        ids = dict.fromkeys(["request_id", "id", "user"], "same")
        headers = dict.fromkeys(["X-Request-Id", "Idempotency-Key"], "same")
        return server.http.post("/v1/completions", json=body | ids, headers=headers).json()

    together = [call.result() for call in [server.in_background(ask, p) for p in "abc"]]
    alone = [ask(prompt) for prompt in "abc"]
    assert [reply["choices"] for reply in together] == [reply["choices"] for reply in alone]
    assert len({reply["id"] for reply in together + alone}) == 6


def test_a_chat_as_open_webui_sends_and_reads_it(server):
    """It passes on every setting that a user has touched, Ollama's too, and reads line by line."""
    listing = server.http.get("/v1/models", headers={"Authorization": "Bearer none"}).json()
    (model,) = listing["data"]
    assert (listing["object"], model["object"]) == ("list", "model")
    assert (type(model["created"]), type(model["owned_by"])) == (int, str)

    settings = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.0, "seed": 0, "stop": []}
    ollamas = {"num_ctx": 2048, "mirostat": 0, "keep_alive": "5m"}
    body = {"model": model["id"], "messages": CHAT, "max_tokens": 8, **settings, **ollamas}
    whole = server.http.post("/v1/chat/completions", json=body | {"stream": False})
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = server.http.post("/v1/chat/completions", json=body)
    assert whole.headers["content-type"] == "application/json"
    assert stream.headers["content-type"].startswith("text/event-stream")

    *events, done, rest = stream.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and "\n" not in event for event in events)
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    heads = {(c["id"], c["object"], c["created"], c["model"]) for c in (*chunks, last)}
    assert heads == {(last["id"], "chat.completion.chunk", last["created"], "ferry")}
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == whole.json()["choices"][0]["message"]["content"]


def test_the_best_n_of_n_are_all_of_them(server):
    ask = {"prompt": "a", "n": 2, "temperature": 1, "seed": 3, "max_tokens": 2}
    assert server.complete(**ask, best_of=2)["choices"] == server.complete(**ask)["choices"]


def test_a_seed_repeats_an_answer_and_no_seed_doesnt(server):
    seeded = [server.tokens(prompt="a", temperature=1, seed=2**70) for _ in range(2)]
    unseeded = [server.tokens(prompt="a", temperature=1) for _ in range(2)]
    assert seeded[0] == seeded[1]
    assert unseeded[0] != unseeded[1]


def test_a_stop_string_that_spans_tokens_ends_the_text_and_the_work(server, tokenizer):
    tokens = server.tokens(prompt="a", max_tokens=8)
    text, seam = tokenizer.decode(tokens), len(tokenizer.decode(tokens[:5]))
    body = {"prompt": "a", "max_tokens": 9000, "stop": ["never", text[seam - 2 : seam + 2]]}
    whole, stream = server.complete(**body), server.stream(**body).finished()
    assert whole["choices"][0]["text"] == stream.text == text[: seam - 2]
    assert (stream.finish, whole["usage"]["completion_tokens"]) == ("stop", 6)
    assert stream.summary["state"] == "finished"
    assert (
        server.complete(**body | {"min_tokens": 7, "max_tokens": 8})["choices"][0]["text"] == text
    )


def test_a_stop_token_is_counted_but_not_spelt(server, tokenizer):
    tokens = server.tokens(prompt="a", max_tokens=4)
    (choice,) = server.complete(prompt="a", stop_token_ids=tokens[-1:], ignore_eos=True)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens, "stop")
    assert choice["text"] == tokenizer.decode(tokens[:-1])


def test_cached_tokens_are_counted_and_a_salt_separates_them(server):
    def ask(salt):
        reply = server.complete(prompt=list(range(100)), max_tokens=3, cache_salt=salt)
        server.wait_until_idle()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    first, again, other = ask("one"), ask("one"), ask("two")
    assert [cached for cached, _ in (first, again, other)] == [0, 96, 0]
    assert first[1] == again[1] == other[1]


def test_choices_come_prompt_by_prompt_and_share_their_prompts_blocks(server):
    prompts, ask = [[5] * 100, [6] * 200], {"temperature": 1, "seed": 3, "max_tokens": 4}
    reply = server.complete(prompt=prompts, n=3, **ask)
    tokens = [choice["token_ids"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert len(set(map(tuple, tokens))) == 6
    assert tokens[::3] == [server.tokens(prompt=prompt, **ask) for prompt in prompts]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (300, 24)
    for index in (1, 2, 4, 5):
        (attempt,) = server.get(f"requests/{reply['id']}.{index}")["attempts"]
        assert attempt["computed_tokens"] <= 16


def test_a_stop_string_ends_only_its_own_choice(server, tokenizer):
    ask = {"prompt": "a", "n": 2, "temperature": 1, "seed": 3, "max_tokens": 9}
    first, second = server.complete(**ask)["choices"]
    stopped, other = server.complete(**ask, stop=tokenizer.decode(first["token_ids"][2:4]))[
        "choices"
    ]
    assert (stopped["finish_reason"], other) == ("stop", second)


def test_a_completions_id_cancels_all_of_its_choices(server):
    call = Call(server, {"messages": CHAT, "n": 3, "max_tokens": 9000, "ignore_eos": True})
    wait_for(lambda: call.has(2))
    assert server.post(f"requests/{call.id}/cancel").status_code == 200
    assert "operator cancelled" in str(call.reading.exception())
    assert not server.get("requests")["requests"]


def test_an_answer_ends_with_length_where_the_pool_does(server):
    (choice,) = server.complete(prompt=[7] * 16380, max_tokens=100)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (4, "length")


def chat(**body):
    return "chat/completions", json.dumps({"messages": CHAT} | body)


def text(**body):
    return "completions", json.dumps({"prompt": "a"} | body)


def schema(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


BAD = [
    (("completions", '{"prompt": '), 400, "valid JSON"),
    (("completions", '{"prompt": "\\ud800"}'), 400, "half of a character"),
    (("completions", b'{"prompt": "\xff"}'), 400, "valid JSON"),
    (("completions", "[" * 100000), 400, "nested over 128"),
    (("completions", "[]"), 400, "JSON object"),
    (("completions", "{}"), 400, "prompt"),
    (("embeddings", '{"input": "a"}'), 400, "generates text"),
    (("nowhere", "{}"), 404, "/v1/nowhere"),
    (text(model="gpt-4"), 404, "gpt-4"),
    (text(prompt="a" * 600000), 413, "--max-body-bytes"),
    (text(prompt="a, " * 150000), 400, "more than twice"),
    (text(priority=-2), 400, "--min-priority"),
    (text(prompt=""), 400, "empty"),
    (text(prompt=[]), 400, "empty"),
    (text(prompt=[49152]), 400, "49152"),
    (text(prompt=[-1]), 400, "-1"),
    (text(prompt=[1.5]), 400, "prompt"),
    (text(prompt=["a", 7]), 400, "mixes token ids"),
    (text(prompt=["a", ""]), 400, "empty"),
    (text(prompt=["a"] * 9, n=128), 400, "1024 choices"),
    (text(prompt=[7] * 16384), 400, "can never fit"),
    (text(max_tokens=20000), 400, "maximum context length is 20000"),
    (text(max_tokens=0), 400, "max_tokens"),
    (text(min_tokens=9, max_tokens=8), 400, "min_tokens"),
    (text(temperature=-1), 400, "temperature"),
    (text(temperature="hot"), 400, "temperature"),
    (text(top_p=1.5), 400, "top_p"),
    (text(top_k=10**30), 400, "top_k"),
    (text(min_p=2), 400, "min_p"),
    (text(priority=10**30), 400, "priority"),
    (text(stop=[1]), 400, "stop"),
    (text(stop_token_ids=[10**9]), 400, "stop_token_ids"),
    (text(n=0), 400, "Invalid n"),
    (text(n=2, best_of=3), 400, "best_of isn't supported"),
    (text(echo=True), 400, "echo isn't supported"),
    (text(tools=TOOLS), 400, "tools isn't supported"),
    (text(logprobs=21), 400, "logprobs"),
    (text(logprobs=0), 400, "engine doesn't support logprobs"),
    (text(presence_penalty=3), 400, "presence_penalty"),
    (text(logit_bias={"ferry": 1}), 400, "token ids"),
    (text(logit_bias={"49152": 1}), 400, "49152"),
    (text(logit_bias={"1": 101}), 400, "logit_bias"),
    (chat(messages=[]), 400, "messages"),
    (chat(messages=[{"role": "wizard", "content": "a"}]), 400, "role"),
    (chat(messages=[{"role": "user"}]), 400, "content"),
    (chat(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), 400, "image_url"),
    (chat(tools=[{"type": "function"}]), 400, "tools"),
    (chat(top_logprobs=2), 400, "needs logprobs"),
    (chat(tools=TOOLS * 2), 400, "same name"),
    (chat(tool_choice="required"), 400, "no tools"),
    (chat(tool_choice=TOOLS[0]), 400, "plan_route"),
    (chat(chat_template_kwargs={"chat_template": "{{ 1 }}"}), 400, "can't set chat_template"),
    (chat(chat_template_kwargs={"messages": []}), 400, "messages"),
    (chat(response_format={"type": "json_object"}), 400, "engine doesn't support response_format"),
    (chat(response_format={"type": "json_schema"}), 400, "needs json_schema.schema"),
    (chat(response_format=schema({"type": "ferry"})), 400, "ferry"),
    (chat(response_format=schema({"$ref": "#/nowhere"})), 400, "nowhere"),
    (chat(response_format=schema({"type": "array", "uniqueItems": True})), 400, "uniqueItems"),
]


def test_bad_input_names_its_cause_and_disturbs_nobody(server):
    bystander = server.stream(prompt="a", max_tokens=100).until(1)
    for (path, content), status, named in BAD:
        response = server.http.post(f"/v1/{path}", content=content)
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (status, "invalid_request_error"), named
        assert named in error["message"]
        assert error.keys() == {"message", "type", "param", "code"}
    assert bystander.finished().tokens == server.tokens(prompt="a", max_tokens=100)
    assert len(bystander.summary["attempts"]) == 1


def test_the_official_client_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError):
        server.openai.chat.completions.create(model="other", messages=CHAT)
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(model="ferry", messages=CHAT, top_p=7, stream=True)
    assert caught.value.param == "top_p"


def test_a_client_that_leaves_mid_stream_stops_the_work(server):
    stream = server.stream(prompt="a", max_tokens=16000, ignore_eos=True).until(2)
    stream.leave()
    wait_for(lambda: stream.summary["state"] == "cancelled")
    server.wait_until_idle()


def test_a_client_that_leaves_before_its_whole_reply_stops_the_work(server):
    body = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True}
    call = server.in_background(server.http.post, "/v1/completions", json=body, timeout=2)
    (request,) = wait_for(lambda: server.get("requests")["requests"])
    assert isinstance(call.exception(), httpx.ReadTimeout)
    wait_for(lambda: server.get(f"requests/{request['id']}")["state"] == "cancelled")


def test_the_generation_config_gives_the_defaults(tmp_path, sim_flags):
    for file in Path(find_model(SMOL).folder).glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 7}')
    with InProcessServer(*sim_flags, "--instances", 1, model=tmp_path) as server:

        def ask(**fields):
            return server.openai.chat.completions.create(
                model=str(tmp_path), messages=CHAT, **fields
            )

        assert ask().usage.completion_tokens == 7
        assert ask().choices == ask(temperature=0).choices != ask(temperature=1).choices

"""Anthropic's Messages API, through its own SDK. An upstream recites what the model says."""

import json
import re
import signal
import socket
from contextlib import closing
from itertools import groupby

import anthropic
import httpx
import pydantic
import pytest

from kvferry.gateway.http.startup import StartupServer
from kvferry.gateway.settings import GatewaySettings
from tests.families import FAMILIES
from tests.harness.in_process import InProcessServer
from tests.harness.scripted import prompts_of, recite, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_tide", "description": "The tide.", "input_schema": CITY}
QUESTION = {"role": "user", "content": "When is high tide?"}
TWO_CALLS = ("Two cities.", "On it.", [("get_tide", {"city": c}) for c in ("Zürich", "Kiel")])
ONE_CALL = ("One more.", "", [("get_tide", {"city": "渡"})])
ANSWER = ("That is all.", 'At "noon", 100% sure. 渡', [])
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)

both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    with serving(FAMILIES["qwen3.5"], kind=InProcessServer) as server:
        yield server
        server.wait_until_idle(instances=1)
        assert "Traceback" not in server.log


def ask(server, streams=False, messages=(QUESTION,), **fields):
    fields = {"model": server.model, "max_tokens": 500, "messages": messages} | fields
    if not streams:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        return stream.get_final_message()


def said(message):
    def of(kind):
        return [block for block in message.content if block.type == kind]

    return (
        "".join(block.thinking for block in of("thinking")),
        "".join(block.text for block in of("text")),
        [(block.name, block.input) for block in of("tool_use")],
    )


@both_ways
def test_a_tool_loop_runs_for_several_turns(server, streams):
    recite(server, TWO_CALLS, ONE_CALL, ANSWER)
    messages, replies, ids = [QUESTION], [], []
    while not replies or replies[-1].stop_reason == "tool_use":
        replies.append(reply := ask(server, streams, messages, tools=[TOOL]))
        calls = [block for block in reply.content if block.type == "tool_use"]
        ids += [call.id for call in calls]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": f"{call.input['city']}: 12"}
            for call in calls
        ]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    assert [said(reply) for reply in replies] == [TWO_CALLS, ONE_CALL, ANSWER]
    assert replies[-1].stop_reason == "end_turn"
    assert len(set(ids)) == 3
    first, second, third = prompts_of(server)
    assert second.startswith(first)
    assert third.startswith(second)
    assert all(text in third for text in ("Two cities.", "Zürich: 12", "Kiel: 12", "渡: 12"))


def events_in(reply):
    """Each must be valid for the SDK's types, and be named after its own type."""
    events = []
    for name, data in re.findall(r"event: (\w+)\ndata: (.*)\n\n", reply.text):
        events.append(event := json.loads(data))
        assert event["type"] == name
        if name not in ("ping", "error"):
            EVENT.validate_python(event)
    return events


def post(server, path="/v1/messages", headers=None, **fields):
    body = {"messages": [QUESTION], "max_tokens": 500} | fields
    return server.http.post(path, json=body, headers=headers)


def error_of(reply):
    assert reply.json().keys() == {"type", "error"}
    assert reply.json()["error"].keys() == {"type", "message"}
    return reply.status_code, reply.json()["error"]["type"]


def test_a_streams_events_come_in_anthropics_order(server):
    recite(server, TWO_CALLS)
    events = events_in(post(server, tools=[TOOL], stream=True))
    names = [event.get("delta", {}).get("type") or event["type"] for event in events]
    block = "content_block_start {} content_block_stop ".format
    blocks = block("thinking_delta signature_delta") + block("text_delta")
    blocks += 2 * block("input_json_delta")
    order = " ".join(name for name, _ in groupby(names))
    assert order == f"message_start {blocks}message_delta message_stop"
    indexes = [event["index"] for event in events if "index" in event]
    assert [index for index, _ in groupby(indexes)] == [0, 1, 2, 3]
    anthropic.types.Message.model_validate(post(server, tools=[TOOL]).json())


@both_ways
def test_a_stop_sequence_is_named(server, streams):
    recite(server, ("No noon yet.", "It is at noon today.", []))
    reply = ask(server, streams, stop_sequences=["never", "noon"])
    assert said(reply) == ("No noon yet.", "It is at ", [])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "noon")


@both_ways
def test_omitted_thinking_is_hidden_but_reaches_the_next_prompt(server, streams):
    recite(server, ONE_CALL, ANSWER)
    fields = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": "omitted"}}
    reply = ask(server, streams, **fields)
    assert [block.type for block in reply.content] == ["thinking", "tool_use"]
    assert reply.content[0].thinking == ""
    result = {"type": "tool_result", "tool_use_id": reply.content[1].id}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    ask(server, streams, [QUESTION, *turns], **fields)
    assert "One more." in prompts_of(server)[1]


@both_ways
def test_a_call_that_is_cut_short_ends_with_max_tokens(server, streams):
    recite(server, ("", "", [("get_tide", {"city": "Kiel " * 200})]))
    reply = ask(server, streams, tools=[TOOL], max_tokens=100)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 100)
    assert said(reply)[2] == [("get_tide", {})]


def test_a_failure_in_mid_stream_is_an_error_event(server):
    recite(server, ("", "", [("get_tide", {"town": 3})]))
    tools = [TOOL | {"strict": True}]
    *before, last = events_in(post(server, tools=tools, stream=True))
    assert (before[0]["type"], last["type"]) == ("message_start", "error")
    assert last["error"]["type"] == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="doesn't match its schema"):
        ask(server, True, tools=tools)
    assert error_of(post(server, tools=tools)) == (502, "api_error")


def test_count_tokens_and_tokenize_give_the_prompt_that_the_model_gets(server):
    recite(server, ANSWER)
    usage = ask(server, system="Be brief.", tools=[TOOL]).usage
    (prompt,) = server.upstream.control()["prompts"]
    counted = server.anthropic.messages.count_tokens(
        model=server.model, messages=[QUESTION], system="Be brief.", tools=[TOOL]
    )
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens == len(prompt)
    function = {"name": "get_tide", "description": "The tide.", "parameters": CITY}
    chat = {
        "messages": [{"role": "system", "content": "Be brief."}, QUESTION],
        "tools": [{"type": "function", "function": function}],
    }
    assert server.http.post("/tokenize", json=chat).json()["tokens"] == prompt
    text = server.http.post("/detokenize", json={"tokens": prompt}).json()
    assert text == {"prompt": server.tokenizer.decode(prompt)}
    assert "<|im_start|>" in text["prompt"]


class TestOnSim:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = "--engine sim --instances 1 --max-model-len 300 --max-body-bytes 5000000"
        more = "--api-key none --api-key other --read-timeout-s 5 --keep-alive-s 0.05"
        names = "--served-model-name", "large", "my small"
        with InProcessServer(*flags.split(), *more.split(), *names, key="none") as server:
            server.model = "large"
            yield server
            assert "Traceback" not in server.log

    def test_a_stream_says_what_a_whole_reply_and_a_chat_say(self, server):
        own = {"seed": 7, "ignore_eos": True, "cache_salt": "same"}
        whole, streamed = (ask(server, s, max_tokens=60, extra_body=own) for s in (False, True))
        chat = post(server, "/v1/chat/completions", max_tokens=60, **own).json()
        assert said(whole) == said(streamed) == ("", chat["choices"][0]["message"]["content"], [])
        assert (streamed.stop_reason, streamed.usage.output_tokens) == ("max_tokens", 60)
        prompt, cached = chat["usage"]["prompt_tokens"], streamed.usage.cache_read_input_tokens
        assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (prompt, 0)
        assert 0 < cached == prompt - streamed.usage.input_tokens

    def test_an_answer_that_fills_the_context_says_so(self, server):
        long = [{"role": "user", "content": "tide " * 230}]
        reply = ask(server, messages=long, extra_body={"ignore_eos": True})
        assert reply.stop_reason == "model_context_window_exceeded"

    def test_a_silent_stream_has_pings(self, server):
        (instance,) = server.instances()
        body = {"messages": [QUESTION], "max_tokens": 2, "stream": True}
        server.signal(instance, signal.SIGSTOP)
        with server.http.stream("POST", "/v1/messages", json=body) as reply:
            names = (line for line in reply.iter_lines() if line.startswith("event: "))
            try:
                assert [next(names), next(names)] == ["event: message_start", "event: ping"]
            finally:
                server.signal(instance, signal.SIGCONT)
            assert list(names)[-1] == "event: message_stop"

    @pytest.mark.parametrize("words", [400, 40000])
    def test_a_prompt_that_is_too_long_is_counted_and_makes_claude_code_compact(
        self, server, words
    ):
        long = [{"role": "user", "content": "tide " * words}]
        counted = server.anthropic.messages.count_tokens(model="large", messages=long).input_tokens
        assert counted > words
        with pytest.raises(anthropic.BadRequestError) as caught:
            ask(server, True, long)
        message = caught.value.body["error"]["message"]
        told = int(re.fullmatch(r"prompt is too long: (\d+) tokens > 300 maximum", message)[1])
        assert told == counted if words == 400 else 600 < told <= counted

    def test_the_key_may_be_in_either_header(self, server):
        def status(**headers):
            return post(server, headers={"Authorization": ""} | headers, max_tokens=1).status_code

        assert status(**{"x-api-key": "other"}) == status(Authorization="Bearer other") == 200
        assert status(**{"x-api-key": "other", "Authorization": "Bearer wrong"}) == 200
        assert status() == status(**{"x-api-key": "wrong"}) == 401
        for path in ("/v1/messages/count_tokens", "/tokenize", "/detokenize"):
            assert post(server, path, {"Authorization": ""}).status_code == 401

    @pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
    def test_every_error_has_anthropics_shape(self, server, path):
        wrong_key = post(server, path, {"Authorization": "Bearer wrong"})
        assert error_of(wrong_key) == (401, "authentication_error")
        assert error_of(post(server, path, model="medium")) == (404, "not_found_error")
        assert error_of(post(server, f"{path}/batches")) == (404, "not_found_error")
        assert error_of(server.http.get(path)) == (405, "invalid_request_error")
        assert error_of(post(server, path, messages=[])) == (400, "invalid_request_error")
        assert error_of(server.http.post(path, content="{")) == (400, "invalid_request_error")
        assert error_of(post(server, path, system="a" * 5000000)) == (413, "request_too_large")
        long_head = server.http.get(path, headers={"X": "a" * 66000})
        assert error_of(long_head) == (431, "invalid_request_error")

    def test_a_body_that_never_ends_gets_anthropics_timeout(self, server):
        head = (
            "POST /v1/messages?beta=true HTTP/1.1\r\nx-api-key: none\r\nContent-Length: 9\r\n\r\n"
        )
        with server.connect(head.encode()) as client:
            status, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
        assert status.startswith(b"HTTP/1.1 408")
        assert json.loads(body)["error"]["type"] == "timeout_error"

    def test_each_name_is_listed_and_answers_as_the_first(self, server):
        assert [model.id for model in server.openai.models.list()] == ["large", "my small"]
        assert server.openai.models.retrieve("my small").id == "my small"
        assert ask(server, model="my small", max_tokens=1).model == "large"

    def test_long_tokens_cant_make_a_huge_reply(self, server):
        (spaces, *_) = server.http.post("/tokenize", json={"prompt": " " * 999}).json()["tokens"]
        reply = server.http.post("/detokenize", json={"tokens": [spaces] * 600000})
        assert reply.status_code == 400
        assert "These tokens spell over" in reply.json()["error"]["message"]

    def test_a_text_is_tokenized_and_detokenized_as_by_vllm(self, server):
        def call(path, **body):
            return server.http.post(path, json=body)

        reply = call("/tokenize", prompt="Hello world", return_token_strs=True).json()
        tokens = reply.pop("tokens")
        assert reply == {"count": 2, "max_model_len": 300, "token_strs": ["Hello", "Ġworld"]}
        assert call("/detokenize", tokens=tokens * 400).json() == {"prompt": "Hello world" * 400}
        assert call("/tokenize", prompt="").json()["tokens"] == []
        assert call("/detokenize", tokens=[]).json() == {"prompt": ""}
        for path, body, status, cause in [
            ("/tokenize", {}, 400, "either prompt or messages"),
            ("/tokenize", {"prompt": [[1]]}, 400, "prompt"),
            ("/tokenize", {"prompt": "a", "model": "medium"}, 404, "'large', 'my small'"),
            ("/detokenize", {"tokens": [10**9]}, 400, "token id 1000000000"),
            ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ]:
            refusal = call(path, **body)
            assert refusal.status_code == status
            assert cause in refusal.json()["error"]["message"]


def test_a_server_that_is_still_loading_is_overloaded():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/messages"
        with closing(StartupServer(GatewaySettings(), listener)):
            reply = httpx.post(url, json={}, trust_env=False, timeout=60)
    assert error_of(reply) == (503, "overloaded_error")
    assert reply.headers["retry-after"] == "1"

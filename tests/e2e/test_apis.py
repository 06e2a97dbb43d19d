"""One conversation through chat completions, Responses and Messages."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.families import CALLS, FAMILIES, REASONING, TEXT, TOOLS
from tests.harness.scripted import recite, scripted, serving
from tests.harness.server import wait_for
from tests.harness.upstream import remote

SYSTEM, QUESTION, RESULT = "Be brief.", "Go.", "High at 6 ü 渡."
FUNCTIONS = [tool["function"] for tool in TOOLS]
START = [{"role": "user", "content": QUESTION}]
AT_ONCE = 10**6


class Chat:
    """Each of these classes sends a reply back as it came, and reads a stream in its own way."""

    path = "/v1/chat/completions"

    def body(self, history):
        return {"messages": [{"role": "system", "content": SYSTEM}, *history], "tools": TOOLS}

    def follow(self, reply):
        message = reply["choices"][0]["message"]
        ids = [call["id"] for call in message.get("tool_calls") or ()]
        return [message, *({"role": "tool", "tool_call_id": id, "content": RESULT} for id in ids)]

    def read(self, events):
        reasoning, text, names, arguments = "", "", [], defaultdict(str)
        for event in events:
            delta = event["choices"][0]["delta"]
            reasoning += delta.get("reasoning") or ""
            text += delta.get("content") or ""
            for call in delta.get("tool_calls") or ():
                names += filter(None, [call["function"].get("name")])
                arguments[call["index"]] += call["function"].get("arguments", "")
        assert events[-1]["choices"][0]["finish_reason"] == "tool_calls"
        return reasoning, text, calls_of(names, arguments)


class Responses:
    path = "/v1/responses"

    def body(self, history):
        tools = [{"type": "function"} | function for function in FUNCTIONS]
        return {"instructions": SYSTEM, "input": history, "tools": tools, "store": False}

    def follow(self, reply):
        ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        result = {"type": "function_call_output", "output": RESULT}
        return reply["output"] + [result | {"call_id": id} for id in ids]

    def read(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["type"] == "response.completed"
        said, arguments = defaultdict(str), defaultdict(str)
        for event in events:
            said[event["type"]] += event.get("delta", "")
            if event["type"] == "response.function_call_arguments.delta":
                arguments[event["output_index"]] += event["delta"]
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert items == events[-1]["response"]["output"]
        calls = calls_of([item["name"] for item in items if "name" in item], arguments)
        return said["response.reasoning_text.delta"], said["response.output_text.delta"], calls


class Messages:
    path = "/v1/messages"

    def body(self, history):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in FUNCTIONS
        ]
        return {"system": SYSTEM, "messages": history, "tools": tools, "max_tokens": 1000}

    def follow(self, reply):
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": RESULT} for id in ids]
        turn = {"role": "assistant", "content": reply["content"]}
        return [turn, {"role": "user", "content": results}] if results else [turn]

    def read(self, events):
        reasoning, text, names, arguments = "", "", [], defaultdict(str)
        for event in events:
            delta = event.get("delta", {})
            reasoning += delta.get("thinking", "")
            text += delta.get("text", "")
            names += filter(None, [event.get("content_block", {}).get("name")])
            if "partial_json" in delta:
                arguments[event["index"]] += delta["partial_json"]
        assert events[-2]["delta"]["stop_reason"] == "tool_use"
        assert events[-1]["type"] == "message_stop"
        return reasoning, text, calls_of(names, arguments)


APIS = Chat(), Responses(), Messages()


def calls_of(names, arguments):
    return list(zip(names, map(json.loads, arguments.values()), strict=True))


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "gemma4"])
def test_a_conversation_has_the_same_tokens_through_every_api(name):
    family = FAMILIES[name]

    def prompts_through(api):
        turns = family.message, (REASONING, "", CALLS[:1]), (REASONING, TEXT, []), ("", TEXT, [])
        recite(server, *turns)
        history = START
        for _, _, calls in turns:
            body = api.body(history) | {"model": server.model}
            reply = server.http.post(api.path, json=body)
            assert reply.status_code == 200, reply.text
            history = history + api.follow(reply.json()) + START * (not calls)
        return server.upstream.control()["prompts"]

    with serving(family) as server:
        chat, responses, messages = map(prompts_through, APIS)

    texts = [server.tokenizer.decode(prompt) for prompt in chat]
    assert [text.count("High at 6") - family.calls for text in texts[1:]] == [0, 1, 1]
    assert REASONING in texts[2]
    assert server.tokenizer.batch_decode(responses) == texts
    assert server.tokenizer.batch_decode(messages) == texts
    assert chat == responses == messages


def kill(server, source):
    source.process.kill()


def migrate(server, source):
    paths = [f"requests/{one['id']}/migrate" for one in server.get("requests")["requests"]]
    for reply in [server.in_background(server.post, path) for path in paths]:
        reply.result().raise_for_status()


@pytest.mark.parametrize("disturb", [migrate, kill])
def test_a_turn_is_the_same_on_every_api_wherever_it_is_disturbed(disturb, tmp_path):
    family = FAMILIES["qwen3.5"]
    script = family.output(tokenizer := family.save(tmp_path))
    cuts = range(1, len(script), 13)
    said = [tokenizer.decode(script[:cut]) for cut in cuts]
    assert any("</think>" not in text for text in said)
    assert any(text.count("<parameter=") > text.count("</parameter>") for text in said)
    first, second = scripted("ids", tmp_path), scripted("ids", tmp_path)

    with (
        ThreadPoolExecutor(len(APIS) * len(cuts)) as threads,
        httpx.Client(limits=httpx.Limits(), timeout=200, trust_env=False) as http,
        remote([first], "--max-num-seqs", 256, "--kv-blocks", 10**6, model=tmp_path) as server,
    ):

        def stream(api):
            body = api.body(START) | {"model": server.model, "stream": True}
            lines = http.post(server.url + api.path, json=body).raise_for_status().text.split("\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            return api.read([event for event in events if event.get("type") != "ping"])

        def all_hang():
            progress = [one["output_tokens"] for one in server.get("requests")["requests"]]
            return sorted(progress) == sorted(hung)

        streams, hung = [], []
        for api in APIS:
            first.control(scripts=[script], step=AT_ONCE, hangs=True, hangs_after=list(cuts))
            streams += [threads.submit(stream, api) for _ in cuts]
            hung.extend(cuts)
            wait_for(all_hang)
        prompt = first.control()["prompts"][-1]
        with second:
            server.post("instances", upstream=second.url).raise_for_status()
            wait_for(lambda: len(server.instances()) == 2)
            second.control(scripts=[script], step=AT_ONCE, prompt_length=len(prompt), prompts=[])
            disturb(server, first)
            turns = [one.result() for one in streams]
            resumed = second.control()["prompts"]

    assert sorted(resumed, key=len) == [prompt + script[:cut] for cut in sorted(hung)]
    assert turns == [family.message] * len(streams)

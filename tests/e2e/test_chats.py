"""Reasoning and calls in today's families' formats, from an upstream that recites them."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from kvferry.engines.remote.text_codec import TextCodec
from tests.families import FAMILIES, QUESTION, TOOLS
from tests.harness.scripted import message_of, said_by, scripted
from tests.harness.server import wait_for
from tests.harness.upstream import remote

KILLED = [("gemma4", "ids"), ("gpt-oss", "text"), ("qwen3.5", "text")]
if os.environ.get("KVFERRY_TEST_EVERY_FAMILY"):  # It takes minutes.
    KILLED += [(name, "ids") for name in FAMILIES if (name, "ids") not in KILLED]
AT_ONCE = 10**6


def without_ids(stream):
    """The official client is slow, so streams that differ in nothing else are read only once."""
    stream = re.sub(r'"id":"chatcmpl-\w+","created":\d+', '"id":"","created":0', stream)
    return re.sub(r'"id":"call_\w+"', '"id":"call"', stream).replace(": keep-alive\n\n", "")


def accumulated(stream):
    *events, done = stream.strip().split("\n\n")
    assert done == "data: [DONE]"
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")))
    (choice,) = state.get_final_completion().choices
    return message_of(choice), choice.finish_reason


@pytest.mark.parametrize(("name", "mode"), KILLED)
def test_a_turn_survives_a_kill_at_any_token(name, mode, tmp_path):
    family = FAMILIES[name]
    script = family.output(tokenizer := family.save(tmp_path))
    said = [said_by(mode, tokenizer, script, count) for count in range(len(script))]
    as_tokens = list if mode == "ids" else TextCodec(tmp_path / "tokenizer.json").continuation
    body = {"messages": QUESTION, "tools": TOOLS, "chat_template_kwargs": family.variables}
    first, second = scripted(mode, tmp_path), scripted(mode, tmp_path)
    limits = "--max-num-seqs", len(script), "--kv-blocks", 10**6

    with (
        ThreadPoolExecutor(len(script)) as threads,
        httpx.Client(limits=httpx.Limits(), timeout=200, trust_env=False) as http,
        remote([first], *limits, model=tmp_path) as server,
    ):

        def stream(seed):
            url, fields = f"{server.url}/v1/chat/completions", {"stream": True, "seed": seed}
            return http.post(url, json=body | fields).raise_for_status().text

        def progress():
            return sorted(one["output_tokens"] for one in server.get("requests")["requests"])

        first.control(scripts=[script], step=AT_ONCE, hangs=True, prompts=[])
        streams = [threads.submit(stream, count) for count in range(len(script))]
        hung = sorted(len(as_tokens(part)) for part in said)
        wait_for(lambda: progress() == hung)
        prompt = first.control()["prompts"][0]
        with second:
            server.post("instances", upstream=second.url).raise_for_status()
            second.control(scripts=[script], step=AT_ONCE, prompt_length=len(prompt), prompts=[])
            first.process.kill()
            distinct = {without_ids(one.result()): count for count, one in enumerate(streams)}
            resumed = second.control()["prompts"]

    assert sorted(resumed, key=len) == [prompt + part for part in said]
    for text, count in distinct.items():
        assert accumulated(text) == (family.message, "tool_calls"), f"killed at {count}"

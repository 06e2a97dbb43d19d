"""Sampling features, swapping and lookahead on the real model."""

import json
import signal

import jsonschema
import pytest
import torch

from tests import features
from tests.features import CHAT, FEATURES, TOOLS, Call, run_all
from tests.harness.server import Server
from tests.models import SEEDED, SMOL

HELLO = [{"role": "user", "content": "Say hello."}]
TIDE = {
    "name": "get_tide",
    "parameters": {
        "type": "object",
        "properties": {
            "port": {"enum": ["Dover", "Calais"]},
            "day": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["port", "day"],
    },
}


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def small_pool():
    flags = "--instances 1 --policy round-robin --preemption-mode swap --block-size 4"
    with Server("--device", "cpu", *flags.split(), "--kv-blocks", 190) as server:
        yield server


@pytest.fixture(scope="module")
def calm(server):
    return run_all(server)


def kill_all(server, _):
    for id in server.instances():
        server.signal(id, signal.SIGKILL)


def crowd_out(server, _):
    """Many urgent choices, which grow until they have the whole pool."""
    hogs = {"prompt": "a", "n": 48, "max_tokens": 17, "ignore_eos": True, "priority": -1}
    Call(server, hogs | SEEDED).finished()


DISTURBANCES = {
    "migrate": ("server", features.migrate_all, features.moved_midway("manual")),
    "swap": ("small_pool", crowd_out, lambda summary: summary["swaps"]),
    "kill": ("server", kill_all, features.moved_midway("crash")),
}


@pytest.fixture(scope="module", params=DISTURBANCES)
def disturbed(request, calm):
    name, disturb, was_disturbed = DISTURBANCES[request.param]
    return run_all(request.getfixturevalue(name), disturb), was_disturbed


def test_each_feature_has_its_effect(calm):
    features.assert_each_has_its_effect(calm)


@pytest.mark.parametrize("name", FEATURES)
def test_a_disturbance_changes_nothing(name, calm, disturbed):
    calls, was_disturbed = disturbed
    features.assert_undisturbed(name, calls[name], calm[name], was_disturbed)


def test_logprobs_are_those_of_the_stock_model(server, stock, tokenizer):
    options = {"model": SMOL, "max_tokens": 4, "extra_body": {"return_token_ids": True}, **SEEDED}
    (chat,) = server.openai.chat.completions.create(
        messages=CHAT, logprobs=True, top_logprobs=3, presence_penalty=2, **options
    ).choices
    prompt = tokenizer.render_chat(CHAT, add_generation_prompt=True)
    ids = tokenizer.encode(prompt, special_tokens=False)
    with torch.no_grad():
        rows = stock(torch.tensor([ids + chat.token_ids])).logits[0, len(ids) - 1 : -1]
    for entry, token, row in zip(
        chat.logprobs.content, chat.token_ids, rows.log_softmax(1), strict=True
    ):
        values, best = row.topk(3)
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            values.tolist(), abs=1e-3
        )
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([t]) for t in best]
    assert b"".join(bytes(e.bytes) for e in chat.logprobs.content).decode() == chat.message.content

    (text,) = server.openai.completions.create(
        prompt=ids, logprobs=0, presence_penalty=2, **options
    ).choices
    found = text.logprobs
    assert found.token_logprobs == pytest.approx(
        [e.logprob for e in chat.logprobs.content], abs=1e-3
    )
    assert found.top_logprobs == [
        {t: v} for t, v in zip(found.tokens, found.token_logprobs, strict=True)
    ]
    assert all(map(text.text.startswith, found.tokens, found.text_offset))


def test_the_official_client_gets_json_and_a_named_call(server):
    create = server.openai.chat.completions.create
    ask = [{"role": "user", "content": 'Write {"ok": true}.'}]
    (choice,) = create(
        model=SMOL,
        messages=ask,
        temperature=0,
        max_tokens=60,
        response_format={"type": "json_object"},
        extra_body={"ignore_eos": True, "min_tokens": 50},
    ).choices
    assert isinstance(json.loads(choice.message.content), dict)
    assert choice.finish_reason == "stop"

    tools = [*TOOLS, {"type": "function", "function": {"name": "now"}}]
    named = {"type": "function", "function": {"name": "now"}}
    (choice,) = create(model=SMOL, messages=ask, tools=tools, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.message.content) == (
        "now",
        "{}",
        None,
    )


def test_a_strict_tool_leaves_the_model_free_to_answer_in_text(server):
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": TIDE | {"strict": True}}]}
    create = server.openai.chat.completions.create
    (choice,) = create(model=SMOL, temperature=0, max_tokens=8, **chat).choices
    assert choice.message.content
    assert choice.message.tool_calls is None
    prompt = server.http.post("/tokenize", json=chat).raise_for_status().json()["tokens"]
    (without_grammar,) = server.complete(prompt=prompt, max_tokens=8)["choices"]
    assert choice.message.content == without_grammar["text"]


def test_a_forced_call_is_in_a_format_whose_markers_the_model_has_no_tokens_for(tokenizer):
    with Server("--device", "cpu", "--instances", 1, "--tool-call-parser", "qwen3_coder") as server:
        (choice,) = server.openai.chat.completions.create(
            model=SMOL,
            messages=HELLO,
            tools=[{"type": "function", "function": TIDE}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=100,
            extra_body={"return_token_ids": True},
        ).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_tide", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), TIDE["parameters"])
    assert "<function=get_tide>\n<parameter=port>" in tokenizer.decode(choice.token_ids)


def test_a_second_turn_goes_to_the_instance_that_holds_the_first(server):
    def turn(messages):
        reply = server.openai.chat.completions.create(
            model=SMOL, messages=messages, max_tokens=4, temperature=0
        )
        return reply, server.get(f"requests/{reply.id}")["instance"]

    server.wait_until_idle()
    chats = [[{"role": "user", "content": f"Name ferry number {n}. " * 8}] for n in range(4)]
    firsts = [future.result() for future in [server.in_background(turn, chat) for chat in chats]]
    assert len({instance for _, instance in firsts}) == 2
    for chat, (first, home) in zip(chats, firsts, strict=True):
        more = [first.choices[0].message, {"role": "user", "content": "Another?"}]
        second, instance = turn(chat + more)
        assert instance == home
        cached = second.usage.prompt_tokens_details.cached_tokens
        assert first.usage.prompt_tokens - 16 < cached <= first.usage.total_tokens

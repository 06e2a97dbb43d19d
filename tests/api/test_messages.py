"""Anthropic's Messages API, through its own SDK. An upstream recites what the model says."""

import pytest

from tests.families import FAMILIES
from tests.harness.in_process import InProcessServer
from tests.harness.scripted import prompts_of, recite, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_tide", "description": "The tide.", "input_schema": CITY}
QUESTION = {"role": "user", "content": "When is high tide?"}
TWO_CALLS = ("Two cities.", "On it.", [("get_tide", {"city": c}) for c in ("Zürich", "Kiel")])
ONE_CALL = ("One more.", "", [("get_tide", {"city": "渡"})])
ANSWER = ("That is all.", 'At "noon", 100% sure. 渡', [])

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

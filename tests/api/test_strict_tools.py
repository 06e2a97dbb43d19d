"""Calls to strict tools are checked against their schemas. An upstream recites the calls."""

import json

import openai
import psutil
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.families import FAMILIES, QUESTION
from tests.harness.in_process import InProcessServer
from tests.harness.scripted import message_of, recite, serving
from tests.harness.server import command_of, wait_for

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
VALID = ("A tool will do.", "On it.", [("get_tide", {"city": "Zürich"})])
INVALID = ("A tool will do.", "On it.", [("get_tide", {"town": 3})])


@pytest.fixture(scope="module")
def server():
    with serving(FAMILIES["qwen3.5"], kind=InProcessServer) as server:
        yield server
        server.wait_until_idle(instances=1)
        assert "Traceback" not in server.log


def ask(server, parameters=CITY, strict=True, **fields):
    function = {"name": "get_tide", "parameters": parameters, "strict": strict}
    tools = [{"type": "function", "function": function}]
    return server.openai.chat.completions.create(
        model=server.model, messages=QUESTION, tools=tools, tool_choice="auto", **fields
    )


def chunks_before_the_error(stream):
    chunks = []
    with pytest.raises(openai.APIError, match="get_tide doesn't match its schema") as caught:
        chunks.extend(stream)
    assert caught.value.code == "invalid_tool_call"
    return [choice for chunk in chunks for choice in chunk.choices]


def test_the_log_names_the_formats_that_were_chosen(server):
    assert server.log.count("Tool call parser: qwen3_xml. Reasoning parser: qwen3.") == 1


@pytest.mark.parametrize("n", [1, 2])
def test_a_valid_call_to_a_strict_tool_passes_whole_and_streamed(server, n):
    recite(server, VALID)
    state = ChatCompletionStreamState()
    for chunk in ask(server, n=n, stream=True):
        state.handle_chunk(chunk)
    for reply in (ask(server, n=n), state.get_final_completion()):
        choices = [(message_of(choice), choice.finish_reason) for choice in reply.choices]
        assert choices == [(VALID, "tool_calls")] * n


@pytest.mark.parametrize("messages", [[INVALID], [VALID, INVALID], [INVALID, VALID]])
def test_an_invalid_call_in_any_choice_fails_a_whole_reply(server, messages):
    recite(server, *messages)
    with pytest.raises(openai.InternalServerError, match="get_tide") as caught:
        ask(server, n=len(messages))
    assert (caught.value.status_code, caught.value.code) == (502, "invalid_tool_call")
    server.wait_until_idle(instances=1)


@pytest.mark.parametrize("messages", [[INVALID], [VALID, INVALID], [INVALID, VALID]])
def test_an_invalid_call_ends_a_stream_with_an_error_and_no_finish_reason(server, messages):
    recite(server, *messages)
    choices = chunks_before_the_error(ask(server, n=len(messages), stream=True))
    invalid = [choice for choice in choices if choice.index == messages.index(INVALID)]
    assert any(choice.delta.tool_calls for choice in invalid)
    assert not any(choice.finish_reason for choice in invalid)
    server.wait_until_idle(instances=1)


def test_a_tool_that_isnt_strict_gets_the_call_as_it_was_written(server):
    recite(server, INVALID)
    assert message_of(ask(server, strict=False).choices[0]) == INVALID


def test_a_client_that_leaves_during_the_check_leaves_nothing_behind(server):
    def checkers_cpu_s():
        children = psutil.Process(server.pid).children(recursive=True)
        checkers = [
            child for child in children if "kvferry.gateway.chat.schema_check" in command_of(child)
        ]
        return {checker: checker.cpu_times().user for checker in checkers}

    # Python's `re` never finishes matching these, so the check lasts until its limit of 30 s.
    endless = CITY | {"properties": {"city": {"type": "string", "pattern": "^(a+)+$"}}}
    recite(server, ("", "", [("get_tide", {"city": "a" * 60 + "!"})]))
    with ask(server, endless, stream=True) as stream:
        parts = (part for chunk in stream for part in chunk.choices[0].delta.tool_calls or ())
        arguments = ""
        while not arguments.endswith("}"):
            arguments += next(parts).function.arguments
        assert json.loads(arguments)["city"].endswith("!")
        before = checkers_cpu_s()
        (checker,) = wait_for(
            lambda: [one for one, s in checkers_cpu_s().items() if s > before.get(one, 0) + 0.5]
        )
    wait_for(lambda: not checker.is_running(), within_s=20)
    server.wait_until_idle(instances=1)
    recite(server, VALID)
    assert message_of(ask(server).choices[0]) == VALID

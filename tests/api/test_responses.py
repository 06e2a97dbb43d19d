"""The Responses API, through the official SDK. An upstream recites the model's words."""

import json

import openai
import pydantic
import pytest

from tests.families import CODE, FAMILIES, QUESTION
from tests.harness.in_process import InProcessServer
from tests.harness.response_events import events_in, finished_response, validate
from tests.harness.scripted import prompts_of, recite, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TIDE = {"type": "function", "name": "get_tide", "parameters": CITY, "strict": True}
TOOLS = [TIDE, {"type": "custom", "name": "run_code"}, {"type": "web_search"}]
TURNS = [
    ("Two cities.", "On it.", [("get_tide", {"city": "Zürich"}), ("get_tide", {"city": "Bern"})]),
    ("Now some code.", "", [("run_code", {"input": CODE})]),
    ("That is all.", "There is no tide.", []),
]


@pytest.fixture(scope="module")
def server():
    with serving(FAMILIES["qwen3.5"], kind=InProcessServer) as server:
        yield server
        server.wait_until_idle(instances=1)
        assert "Traceback" not in server.log


def whole(server, **fields):
    raw = server.openai.responses.with_raw_response.create(model=server.model, **fields)
    return openai.types.responses.Response.model_validate_json(raw.text, strict=True)


def streamed(server, **fields):
    with server.openai.responses.stream(model=server.model, **fields) as stream:
        return stream.get_final_response()


def raw_events(server, **fields):
    reply = server.http.post("/v1/responses", json=fields | {"stream": True})
    assert reply.status_code == 200
    assert reply.headers["content-type"].startswith("text/event-stream")
    return events_in(reply.content)


def validated(server, **fields):
    response = finished_response(raw_events(server, **fields))
    return openai.types.responses.Response.model_validate(response)


def turn_of(response):
    reasoning, calls = response.output[0].content[0].text, []
    for item in response.output:
        if item.type == "function_call":
            calls.append((item.name, json.loads(item.arguments)))
        elif item.type == "custom_tool_call":
            calls.append((item.name, {"input": item.input}))
    return reasoning, response.output_text, calls


@pytest.mark.parametrize("ask", [whole, streamed, validated])
def test_a_tool_loop_runs_and_each_prompt_goes_on_from_the_last_turn(server, ask):
    recite(server, *TURNS)
    items = list(QUESTION)
    for turn in TURNS:
        response = ask(server, input=items, instructions="Be brief.", tools=TOOLS, store=False)
        assert (response.status, turn_of(response)) == ("completed", turn)
        items += [item.to_dict() for item in response.output]
        items += [
            {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done."}
            for item in response.output
            if item.type.endswith("_call")
        ]
    prompts = prompts_of(server)
    for earlier, turn, later in zip(prompts, TURNS, prompts[1:], strict=False):
        written = server.tokenizer.decode(server.family.output(server.tokenizer, turn))
        assert later.startswith(earlier + written)
    assert len({item["call_id"] for item in items if "call_id" in item}) == 3


def test_plain_text_streams_with_valid_events(server):
    recite(server, ("Hm.", text := 'A long "answer", 100% 渡. ' * 20 + "Done.", []))
    assert validated(server, input="Go.").output_text == text


def test_a_response_reports_the_sampling_that_was_used(server):
    recite(server, TURNS[2])
    response = whole(server, input="Go.", top_p=0.5)
    assert (response.temperature, response.top_p) == (1, 0.5)


def test_the_sdk_parses_structured_output(server):
    class Tide(pydantic.BaseModel):
        height: int

    # An upstream that enforces a schema writes the JSON alone, without reasoning.
    script = server.tokenizer.encode('{"height": 3}<|im_end|>', add_special_tokens=False)
    server.upstream.control(scripts=[script])
    response = server.openai.responses.parse(model=server.model, input="Go.", text_format=Tide)
    assert response.output_parsed == Tide(height=3)


@pytest.mark.parametrize("ask", [whole, validated])
def test_max_output_tokens_makes_a_response_incomplete(server, ask):
    recite(server, TURNS[0])
    response = ask(server, input="Go.", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.output_tokens == 3


def test_a_failure_in_a_stream_ends_it_with_response_failed(server):
    recite(server, ("Hm.", "", [("get_tide", {"town": 3})]))
    validate(events := raw_events(server, input="Go.", tools=TOOLS))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["output"][-1]["status"] == "incomplete"
    with pytest.raises(openai.APIError, match="get_tide doesn't match its schema"):
        streamed(server, input="Go.", tools=TOOLS)


def test_an_overflow_is_reported_where_each_client_looks_for_it(server):
    history = "渡" * 20_000
    with pytest.raises(openai.BadRequestError) as caught:
        whole(server, input=history)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")

    *earlier, failed = raw_events(server, input=history)
    validate(earlier)
    assert earlier[-1]["error"]["code"] == "context_length_exceeded"
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_tools_in_the_input_count_against_the_limit_on_schemas(server):
    tool = {"type": "function", "name": "get_tide", "description": "a" * (2 << 20)}
    added = {"type": "additional_tools", "role": "developer", "tools": [tool]}
    with pytest.raises(openai.BadRequestError, match="--max-schema-bytes"):
        whole(server, input=[added, *QUESTION])


def test_any_other_refusal_of_a_stream_has_its_status(server):
    with pytest.raises(openai.BadRequestError, match="web_search"):
        streamed(server, input="Go.", tools=TOOLS, tool_choice={"type": "web_search"})
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.create(model="another", input="Go.", stream=True)

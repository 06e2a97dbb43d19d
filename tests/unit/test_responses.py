"""The Responses adapter, from a body to a prompt and from the model's tokens to events."""

import json
from functools import cache
from itertools import takewhile

import msgspec
import pytest

from kvferry.gateway.api.adapter import ReplyContext
from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.detokenizer import Detokenizer
from kvferry.gateway.generation import TokenCounts
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputProcessor, OutputRules
from kvferry.gateway.parsers.events import text_of
from kvferry.gateway.state.request_state import RequestState
from kvferry.gateway.state.settings import RequestSettings
from kvferry.protocol.types import EVERY_ABILITY, Capacity, InstanceInfo, Logprobs
from tests.families import CODE, FAMILIES, QUESTION, TOOLS
from tests.harness.response_events import events_in, finished_response, validate
from tests.unit.chats import CONTEXT, Chats

ID = "resp_" + "ab" * 16
FUNCTIONS = [{"type": "function", "strict": False} | tool["function"] for tool in TOOLS]
PATCH = {"type": "custom", "name": "patch", "format": {"type": "text"}}
HOSTED = [{"type": "web_search"}, {"type": "mcp", "server_label": "a", "authorization": "secret"}]
SOME_FAMILIES = ["qwen3", "qwen3.5", "gpt-oss", "glm4.7", "kimi-k2", "llama3.1"]


class Responses(Chats):
    def accept(self, history=(), **fields):
        defaults = {"input": QUESTION, "chat_template_kwargs": self.family.variables}
        body = ResponsesAdapter.parse(defaults | fields, history)
        (request,), parsers = self._input_processor.requests(ID, body, CONTEXT, SchemaCheck())
        body.options.created_at = 1
        return body, request, parsers

    def tokens(self, **fields):
        return list(self.accept(**fields)[1].prompt)

    def text(self, **fields):
        return self.stock.decode(self.tokens(**fields))

    def written(self, reasoning, text, calls):
        return self.family.output(self.stock, (reasoning, text, calls))

    def deltas(self, tokens, end="stop", **fields):
        """A new adapter, and a delta for each token."""
        body, request, parsers = self.accept(**fields)
        instances = {"a": InstanceInfo(Capacity(1, 1, 1, 1, 1, None, EVERY_ABILITY), "")}
        state = RequestState(request, b"", instances, RequestSettings(), 0)
        state.output += tokens
        state.logprobs += [Logprobs(-1.0, [(tokens[0], -2.0)])] * len(tokens) * body.logprobs
        state.end, deltas = end, []
        rules = OutputRules(parsers, [], False, self._passing)
        processor = OutputProcessor(0, state, Detokenizer(self.tokenizer), rules)
        while processor.read(deltas) or processor.check:
            pass
        counts = TokenCounts(len(request.prompt), 16, len(tokens))
        adapter = ResponsesAdapter(body, ReplyContext(ID, "m", self.tokenizer, 0, lambda: counts))
        adapter.completed_at = 2
        return adapter, deltas

    def stream(self, tokens, step=1, **fields):
        adapter, deltas = self.deltas(tokens, **fields)
        data = adapter.stream_start()
        for start in range(0, len(deltas), step):
            data += adapter.chunks(deltas[start : start + step])
        return data + adapter.stream_end()

    def response(self, tokens, **fields):
        """The whole reply. The stream must be valid, and end with the same."""
        adapter, deltas = self.deltas(tokens, **fields)
        adapter.gather(deltas)
        whole = msgspec.to_builtins(adapter.whole_reply())
        assert finished_response(events_in(self.stream(tokens, **fields))) == whole
        return whole


@cache
def responses_of(name):
    return Responses(FAMILIES[name])


@pytest.fixture
def qwen():
    return responses_of("qwen3")


def results_for(output):
    calls = [item for item in output if "call_id" in item]
    return [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done."}
        for call in calls
    ]


def refusal(responses, **fields):
    with pytest.raises(ApiError) as caught:
        responses.accept(**fields)
    return caught.value


@pytest.mark.parametrize("name", SOME_FAMILIES)
def test_output_that_is_sent_back_gives_the_tokens_of_the_same_chat(name):
    responses = responses_of(name)
    reasoning, text, calls = responses.family.message
    output = responses.response(responses.written(reasoning, text, calls), tools=FUNCTIONS)[
        "output"
    ]
    called = [item for item in output if item["type"] == "function_call"]
    assert [(item["name"], json.loads(item["arguments"])) for item in called] == calls

    tool_calls = [{"id": item["call_id"], "function": item} for item in called]
    chat = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "reasoning": reasoning, "content": text, "tool_calls": tool_calls},
        *({"role": "tool", "tool_call_id": one["id"], "content": "Done."} for one in tool_calls),
    ]
    expected = responses.request(messages=chat, tools=TOOLS, reasoning_effort="high").prompt
    fields = {"instructions": "Be brief.", "tools": FUNCTIONS, "reasoning": {"effort": "high"}}
    results = results_for(output)
    assert responses.tokens(input=[*QUESTION, *output, *results], **fields) == expected
    assert responses.tokens(history=[*QUESTION, *output], input=results, **fields) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm4.7"])
@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
def test_the_next_prompt_goes_on_from_what_the_model_wrote(name, dropped):
    responses = responses_of(name)
    tools = [{"type": "namespace", "name": "box", "tools": FUNCTIONS}, PATCH]
    fields = {"tools": tools, "include": ["reasoning.encrypted_content"]}
    calls = [("box__get-tide", {}), ("patch", {"input": CODE})]
    written = responses.written("Think of ü.", "On it.", calls)
    thought, *rest = responses.response(written, **fields)["output"]
    assert (rest[1]["namespace"], rest[1]["name"], rest[2]["input"]) == ("box", "get-tide", CODE)

    del thought[dropped]
    later = responses.text(input=[*QUESTION, thought, *rest, *results_for(rest)], **fields)
    assert later.startswith(responses.text(**fields) + responses.stock.decode(written[:-1]))


def test_what_a_client_changes_by_the_way_reaches_neither_prompt_nor_salt(qwen):
    def prompt_and_salt(session, content, tools):
        message = {"type": "message", "id": f"msg_{session}", "role": "user", "content": content}
        incidental = dict.fromkeys(("prompt_cache_key", "user", "safety_identifier"), session)
        incidental |= {"metadata": {"turn": session}, "client_metadata": {"turn": session}}
        request = qwen.accept(input=[message], tools=tools, **incidental)[1]
        return list(request.prompt), request.cache_salt

    parts = [{"type": "input_text", "text": "Go."}]
    assert prompt_and_salt("a", "Go.", FUNCTIONS) == prompt_and_salt("b", parts, HOSTED + FUNCTIONS)


def test_events_dont_depend_on_how_tokens_were_batched(qwen):
    tokens = qwen.written(*qwen.family.message)
    assert len({qwen.stream(tokens, step, tools=FUNCTIONS) for step in (1, 2, 7, 1000)}) == 1


def test_the_fast_path_for_text_writes_the_same_events(qwen):
    tokens = qwen.encode('100% "?" %b\n\n:-1, ü<|im_end|>')
    adapter, (*deltas, last) = qwen.deltas(tokens)
    data = adapter.stream_start()
    data += b"".join(adapter.text_encoder()(text_of(one.events)) for one in deltas if one.events)
    assert data + adapter.chunks([last]) + adapter.stream_end() == qwen.stream(tokens)


def test_an_answer_that_is_cut_anywhere_is_incomplete(qwen):
    tokens = qwen.written("Hm.", "So.", [("run_code", {"code": "1"})])
    last_items = set()
    for count in range(1, len(tokens)):
        response = qwen.response(tokens[:count], end="length", tools=FUNCTIONS)
        assert (response["status"], response["completed_at"]) == ("incomplete", None)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        *earlier, last = response["output"]
        assert all(item["status"] == "completed" for item in earlier)
        last_items.add((last["type"], last["status"]))
        assert qwen.tokens(input=[*QUESTION, *response["output"], *QUESTION], tools=FUNCTIONS)
    cut = {(kind, "incomplete") for kind in ("reasoning", "message", "function_call")}
    assert last_items == cut | {("function_call", "completed")}


def test_usage_counts_reasoning_and_cached_tokens(qwen):
    thought = qwen.encode("<think>\nTwo steps.")
    tokens = thought + qwen.encode("\n</think>\n\nHello.<|im_end|>")
    usage = qwen.response(tokens)["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": len(thought)}
    assert usage["input_tokens_details"]["cached_tokens"] == 16
    assert usage["total_tokens"] == len(qwen.tokens()) + len(tokens)


def test_log_probabilities_spell_the_text(qwen):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    (message,) = qwen.response(qwen.encode("Hi, 渡.<|im_end|>"), **fields)["output"]
    (part,) = message["content"]
    assert b"".join(bytes(one["bytes"]) for one in part["logprobs"]).decode() == "Hi, 渡."
    assert {len(one["top_logprobs"]) for one in part["logprobs"]} == {1}


@pytest.mark.parametrize(("status", "code"), [(503, "server_error"), (400, "invalid_prompt")])
def test_a_failure_in_a_call_doesnt_finish_the_call(qwen, status, code):
    tokens = qwen.written("", "", [("run_code", {"code": CODE})])
    adapter, deltas = qwen.deltas(tokens, tools=FUNCTIONS)
    data = adapter.stream_start() + adapter.chunks(deltas[:-10])
    events = events_in(data + adapter.stream_error(ApiError(status, "Lost.", code="why")))
    validate(events)
    *earlier, error, failed = events
    assert not any(event["type"].endswith(".done") for event in earlier)
    assert (error["type"], error["code"], failed["type"]) == ("error", "why", "response.failed")
    assert failed["response"]["error"] == {"code": code, "message": "Lost."}
    assert [item["status"] for item in failed["response"]["output"]] == ["incomplete"]


def test_a_background_response_begins_as_queued(qwen):
    events = events_in(qwen.stream(qwen.written("", "Hi.", []), background=True))
    validate(events)
    head = takewhile(lambda event: "response" in event, events)
    assert [event["response"]["status"] for event in head] == ["queued", "queued", "in_progress"]


def test_a_tool_that_the_clients_search_finds_can_be_called(qwen):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    written = qwen.written("", "", [("tool_search", {"query": "tide"})])
    (search,) = qwen.response(written, tools=tools)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "tide"})

    box = {"type": "namespace", "name": "box", "description": "", "tools": FUNCTIONS}
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [box]}
    fields = {"tools": tools, "input": [*QUESTION, search, found, search, found]}
    (call,) = qwen.response(qwen.written("", "", [("box__get-tide", {})]), **fields)["output"]
    assert (call["namespace"], call["name"]) == ("box", "get-tide")
    assert qwen.text(**fields).count('{"name": "box__get-tide"') == 1


def test_a_conversation_that_began_at_another_server_goes_on(qwen):
    summary = [{"type": "summary_text", "text": "A summary."}]
    image = [{"type": "input_text", "text": "Shot:"}, {"type": "input_image", "image_url": "data:"}]
    items = [
        *QUESTION,
        {"type": "agent_message", "content": [{"type": "input_text", "text": "A task."}]},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "reasoning", "summary": summary, "encrypted_content": "gAAAAAB"},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "a", "output": "a.txt"},
        {"type": "function_call", "call_id": "b", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": image},
    ]
    text = qwen.text(input=items)
    kept = ["A task.", "A summary.", '"local_shell", "arguments": {"command": ["ls"]}', "a.txt"]
    assert [words for words in kept if words not in text] == []
    assert "image" in text.partition("Shot:")[2]
    assert "gAAAAAB" not in text


def test_tools_that_are_found_again_count_once():
    searches = [
        {
            "type": "tool_search_output",
            "tools": [tool | {"description": str(n)} for tool in FUNCTIONS],
        }
        for n in range(300)
    ]
    body = ResponsesAdapter.parse({"input": searches})
    assert [tool.name for tool in body.tools] == ["run_code", "get-tide"]


def test_an_item_can_change_the_effort(qwen):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    updated = qwen.tokens(input=[*QUESTION, update], reasoning={"effort": "high"})
    assert updated == qwen.tokens(reasoning={"effort": "none"}) != qwen.tokens()


TIDE = {"type": "function", "function": {"name": "get-tide"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
SAMPLING = {"temperature": 0.5, "top_k": 3, "ignore_eos": True, "priority": 2, "cache_salt": "s"}


@pytest.mark.parametrize(
    ("own", "chats"),
    [
        ({"tool_choice": "required"},) * 2,
        ({"tool_choice": "none"},) * 2,
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": {"type": "function", "name": "get-tide"}}, {"tool_choice": TIDE}),
        (
            {"tool_choice": {"type": "custom", "name": "patch"}},
            {"tool_choice": {"type": "custom", "custom": {"name": "patch"}}},
        ),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "web_search"}, {"type": "function", "name": "get-tide"}],
                }
            },
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [TIDE]},
                }
            },
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (SAMPLING | {"max_output_tokens": 5}, SAMPLING | {"max_tokens": 5}),
    ],
)
def test_a_field_asks_of_the_engine_what_its_counterpart_in_a_chat_does(qwen, own, chats):
    own |= {"tools": [*FUNCTIONS, *HOSTED, PATCH], "seed": 7}
    chat_tools = [*TOOLS, {"type": "custom", "custom": {"name": "patch"}}]
    request, chat = qwen.accept(**own)[1], qwen.request(**chats | {"tools": chat_tools, "seed": 7})
    assert (list(request.prompt), request.sampling) == (chat.prompt, chat.sampling)
    assert (request.priority, request.cache_salt) == (chat.priority, chat.cache_salt)
    assert "secret" not in json.dumps(qwen.response(qwen.written("", "{}", []), **own))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
        ({"input": [{"type": []}]}, "input[0].role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "input[0]"),
        ({"tools": [{"name": "a"}]}, "tools[0].type"),
        ({"tools": TOOLS}, "tools[0].name"),
        ({"tools": FUNCTIONS * 2}, "tools"),
        ({"tools": HOSTED, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": HOSTED, "tool_choice": "required"}, "tools"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": HOSTED}},
            "tool_choice",
        ),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"guided_regex": "a"}, "guided_regex"),
    ],
)
def test_bad_input_gets_a_400_that_names_its_place(qwen, fields, param):
    error = refusal(qwen, **fields)
    assert (error.status, error.param) == (400, param)

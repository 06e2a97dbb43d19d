"""From a chat to its prompt and its grammar, and back from tokens that the grammar allows."""

import json
import random
from types import SimpleNamespace

import jsonschema
import msgspec
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from kvferry.gateway.chat.processor import ChatProcessor
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.detokenizer import Detokenizer
from kvferry.gateway.generation_request import ChatRequest
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.parsers.events import Arguments, CallStart, Reasoning, text_of
from kvferry.gateway.parsers.scanner import TOKEN
from kvferry.models.model import find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from tests.features import CHAT, SCHEMA, TOOLS
from tests.models import SMOL

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[THINK]", "[/THINK]"]
ORDINARY = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
DUMP = "{{ tools | tojson }}\n{{ messages | tojson }}\n{{ mood }}"
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [
    *CHAT,
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "one"},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "two"}]},
]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Its markers are tokens, special or not as in the models that use them."""
    base = AutoTokenizer.from_pretrained(SMOL)
    base.add_tokens(SPECIAL, special_tokens=True)
    base.add_tokens(ORDINARY)
    base.save_pretrained(folder := str(tmp_path_factory.mktemp("marked")))
    return Tokenizer(find_model(folder), ModelSettings(folder, chat_template=f"{DUMP} [ARGS]"))


@pytest.fixture(scope="module")
def ll_tokenizer(tokenizer):
    return LLTokenizer(tokenizer.vocabulary.file.read_text())


def allows(ll_tokenizer, grammar, text):
    matcher = LLMatcher(ll_tokenizer, grammar, log_level=0)
    return matcher.consume_tokens(ll_tokenizer.tokenize_str(text)) and matcher.is_accepting()


def render(tokenizer, parser="auto", reasoning="none", **body):
    settings = ModelSettings(SMOL, tool_call_parser=parser, reasoning_parser=reasoning)
    return ChatProcessor(tokenizer, settings).process(
        msgspec.convert({"messages": CHAT} | body, ChatRequest), SchemaCheck()
    )


class Parsed:
    def __init__(self, events):
        self.content, self.calls = text_of(events), []
        self.reasoning = [event for event in events if type(event) is Reasoning]
        for event in events:
            if type(event) is CallStart:
                self.calls.append(SimpleNamespace(name=event.name, arguments=""))
            elif type(event) is Arguments:
                self.calls[-1].arguments += event.text


def random_answer(tokenizer, rendered, seed):
    """Takes a marker or the end half of the time that it may."""
    vocabulary, rng = tokenizer.vocabulary, random.Random(seed)
    ll_tokenizer = LLTokenizer(vocabulary.file.read_text(), eos_token=vocabulary.eos_token_id)
    matcher, events, markers = (
        LLMatcher(ll_tokenizer, rendered.constraint["grammar"]),
        [],
        rendered.parsers.markers,
    )
    detokenizer, parser = Detokenizer(tokenizer), rendered.parsers.make_parser(True)
    while True:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        ways_on = [token for token in (*markers, ll_tokenizer.eos_token) if bits[token]]
        token = int(rng.choice(ways_on if ways_on and rng.random() < 0.5 else bits.nonzero()[0]))
        events += parser.add(TOKEN + markers[token] if token in markers else detokenizer.add(token))
        if token == ll_tokenizer.eos_token:
            return Parsed(events + parser.end(is_cut=False))
        matcher.consume_token(token)


@pytest.mark.parametrize(
    ("parser", "reasoning"),
    [("hermes", "deepseek_r1"), ("llama3_json", "none"), ("mistral", "mistral")],
)
def test_whatever_a_forced_call_may_be_is_read_as_valid_calls(marked, parser, reasoning):
    rendered = render(marked, parser, reasoning, tools=TOOLS, tool_choice="required")
    answers = [random_answer(marked, rendered, seed) for seed in range(5)]
    for parsed in answers:
        assert parsed.calls
        assert not parsed.content
        for call in parsed.calls:
            assert call.name == "plan_route"
            jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert any(len(parsed.calls) > 1 for parsed in answers)
    assert any(parsed.reasoning for parsed in answers) == (reasoning != "none")


def test_with_tools_and_a_format_an_answer_is_a_call_or_in_that_format(marked):
    format = {"type": "json_schema", "json_schema": {"schema": {"const": {"name": "f"}}}}
    rendered = render(marked, "llama3_json", tools=TOOLS, response_format=format)
    answers = [random_answer(marked, rendered, seed) for seed in range(8)]
    assert {(parsed.content, bool(parsed.calls)) for parsed in answers} == {
        ('{"name": "f"}', False),
        ("", True),
    }


def test_reasoning_may_come_before_json_even_if_its_markers_arent_tokens(tokenizer, ll_tokenizer):
    grammar = render(
        tokenizer, reasoning="qwen3", response_format={"type": "json_object"}
    ).constraint["grammar"]
    assert allows(ll_tokenizer, grammar, "<think>Hm.\n{</think>\n\n{}")
    assert allows(ll_tokenizer, grammar, '{"a": 1}')
    assert not allows(ll_tokenizer, grammar, "<think>Hm.</think>No.</think>{}")


@pytest.mark.parametrize(
    ("parameters", "takes_others"),
    [
        (None, False),
        ({"properties": {}}, False),
        ({"title": "F", "properties": {"a": {"type": "integer"}}, "required": []}, False),
        ({"type": "object"}, True),
        ({"properties": {}, "additionalProperties": True}, True),
        ({"properties": {}, "required": ["b"]}, True),
        ({"properties": {}, "anyOf": [{"properties": {"b": {"type": "integer"}}}]}, True),
    ],
)
def test_a_forced_call_has_only_the_listed_arguments_unless_the_schema_says_more(
    tokenizer, ll_tokenizer, parameters, takes_others
):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    grammar = render(tokenizer, tools=[tool], tool_choice=tool).constraint["grammar"]
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    assert allows(ll_tokenizer, grammar, call % '{"b": 1}') == takes_others
    assert takes_others or allows(ll_tokenizer, grammar, call % "{}")


@pytest.mark.parametrize("wrong", [{"required": 1}, {"required": [[]]}, {"properties": 1}])
def test_malformed_parameters_are_refused_by_the_tools_name(tokenizer, wrong):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}} | wrong}}
    with pytest.raises(ApiError, match="of the tool f"):
        render(tokenizer, tools=[tool], tool_choice=tool)


def test_content_may_be_a_list_with_plain_strings(tokenizer):
    messages = [{"role": "user", "content": ["one", {"type": "text", "text": "two"}]}]
    assert "user\none\ntwo<|im_end|>" in render(tokenizer, messages=messages).prompt.text


@pytest.mark.parametrize(
    "called", [{"tool_calls": [CALL | {"id": None}]}, {"function_call": CALL["function"]}]
)
def test_an_earlier_call_needs_no_id_and_may_be_in_the_older_form(tokenizer, called):
    prompt = render(tokenizer, messages=[*CHAT, {"role": "assistant"} | called]).prompt.text
    assert '{"name": "f", "arguments": {"a": 1}}' in prompt


def test_a_last_message_that_is_a_prefix_is_continued(tokenizer):
    begun = [*CHAT, {"role": "assistant", "content": "We sail", "prefix": True}]
    assert render(tokenizer, messages=begun).prompt.text.endswith("assistant\nWe sail")
    assert render(tokenizer, messages=[*begun, CHAT[1]]).prompt.text.endswith("assistant\n")
    with pytest.raises(ApiError, match="prefix can't go with response_format"):
        render(tokenizer, messages=begun, response_format={"type": "json_object"})


def test_a_template_gets_tools_calls_and_variables_as_it_expects_them(marked):
    prompt = render(
        marked, "mistral", messages=HISTORY, tools=TOOLS, chat_template_kwargs={"mood": "calm"}
    ).prompt.text
    tools, messages, mood = prompt.split("\n")
    call, result = json.loads(messages)[2]["tool_calls"][0], json.loads(messages)[3]
    assert (json.loads(tools), mood, call["function"]["arguments"]) == (
        TOOLS,
        "calm [ARGS]",
        {"a": 1},
    )
    assert call["id"] == result["tool_call_id"]
    assert (len(call["id"]), call["id"].isalnum()) == (9, True)


def test_an_unknown_format_is_only_a_hint(tokenizer):
    properties = {"format": {"format": "uuid4"}, "b": {"const": {"format": "x"}}}
    format = {"type": "json_schema", "json_schema": {"schema": {"properties": properties}}}
    grammar = render(tokenizer, response_format=format).constraint["grammar"]
    assert '{"format": {}, "b": {"const": {"format": "x"}}}' in grammar


def test_a_template_that_knows_no_tools_gets_them_as_text(tokenizer):
    prompt = render(tokenizer, messages=HISTORY, tools=TOOLS).prompt.text
    assert "Be brief.\n\nYou can call these functions:\n" in prompt
    assert json.dumps(SCHEMA, ensure_ascii=False) in prompt
    assert prompt.count('<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>') == 2
    assert "user\n<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n" in prompt


def test_tools_are_refused_by_name_where_their_calls_couldnt_be_read(marked):
    with pytest.raises(ApiError, match="--tool-call-parser"):
        render(marked, tools=TOOLS)


def test_a_tokens_bytes_add_up_to_the_text(tokenizer):
    text = "Zürich 渡し場 🚢\n\x00\xad!"
    tokens = tokenizer.encode(text, special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()

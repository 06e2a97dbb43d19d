"""Every family, with its real chat template: what it writes is read, and can be enforced."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal, get_args

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from kvferry.gateway.parsers.events import Arguments, CallStart, End, Reasoning, Text
from kvferry.gateway.parsers.families import CALLS as CALL_FORMATS
from kvferry.gateway.parsers.families import REASONING as REASONING_FORMATS
from kvferry.models.settings import ReasoningParser, ToolCallParser
from tests.families import (
    ARGUMENTS,
    CALLS,
    FAMILIES,
    PARAMETERS,
    QUESTION,
    REASONING,
    TEXT,
    TOOLS,
)
from tests.unit.chats import Chats, chats_of

STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(params=FAMILIES)
def chats(request):
    return chats_of(request.param)


def output_of(chats, message=None):
    return chats.family.output(chats.stock, message)


def test_the_flags_name_every_format():
    assert set(get_args(ToolCallParser)) == {"auto", "hf", *CALL_FORMATS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", *REASONING_FORMATS}


def test_its_formats_are_chosen_without_a_flag(chats):
    assert (chats.formats.calls_name, chats.formats.reasoning_name) == chats.family.parsers


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_a_turn_that_its_template_writes_is_read_back(chats, step):
    assert chats.read(output_of(chats), tools=TOOLS, step=step) == chats.family.message
    assert chats.events[-1] == End("stop", has_calls=True)


def test_it_is_read_back_from_an_upstreams_text_wherever_that_is_cut(chats):
    *tokens, end = output_of(chats)
    text, rng = chats.stock.decode(tokens), random.Random(0)
    for longest in (1, 4, 9, 30):
        cuts = [0]
        while cuts[-1] < len(text):
            cuts.append(cuts[-1] + rng.randint(1, longest))
        again = [t for a, b in pairwise(cuts) for t in chats.encode(text[a:b])]
        assert chats.read([*again, end], tools=TOOLS, from_text=True) == chats.family.message


def test_a_turn_without_calls_is_read_back(chats):
    message = (REASONING * chats.family.reasons, f"{TEXT}\n", [])
    for tools in (TOOLS, []):
        reasoning, text, calls = chats.read(output_of(chats, message), tools=tools)
        assert (reasoning, text.strip(), calls) == (message[0], TEXT, [])


def test_events_come_in_order_and_a_long_argument_while_it_is_written(chats):
    reasoning, text, _ = chats.family.message
    for arguments in ({"code": "abc " * 99}, {"zip": "n " * 99}, {"options": {"tags": [1] * 99}}):
        chats.chunks(output_of(chats, (reasoning, text, [("run_code", arguments)])), tools=TOOLS)
        kinds = [type(event) for event in chats.events]
        assert kinds.count(Arguments) > 70
        order = [Reasoning] * bool(reasoning) + [CallStart, Arguments, End]
        assert [kind for kind in dict.fromkeys(kinds) if kind is not Text] == order


def test_an_answer_cut_at_any_token_has_no_call_that_passes_for_whole(chats):
    tokens = output_of(chats)
    for count in range(1, len(tokens), 3):
        choice = chats.choice(tokens[:count], tools=TOOLS, end="length", step=1000)
        assert choice["finish_reason"] == "length"
        for call in choice["message"].get("tool_calls", ())[:1]:
            try:
                arguments = json.loads(call["function"]["arguments"])
            except json.JSONDecodeError:
                continue
            assert arguments == ARGUMENTS


def test_an_argument_may_be_about_the_markup(chats):
    reasoning, text, _ = chats.family.message
    format = chats.formats.calls
    code = f"a = '{format.closer}' + '{''.join(format.openers)}' + '</parameter>'"
    message = (reasoning, text, [("run_code", {"code": code, "count": 1})])
    assert chats.read(output_of(chats, message), tools=TOOLS) == message


def test_a_tool_loops_history_is_rendered_with_nothing_lost(chats):
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in CALLS
    ]
    messages = [
        {"role": "system", "content": "RULE_ONE"},
        {"role": "developer", "content": "RULE_TWO"},
        *QUESTION,
        {"role": "assistant", "content": TEXT, "reasoning": REASONING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_run_code", "content": "RESULT_ONE"},
        {"role": "tool", "tool_call_id": "call_get-tide", "content": "RESULT_TWO"},
        {"role": "assistant", "content": None, "refusal": "I_WONT"},
        {"role": "developer", "content": "RULE_THREE"},
        {"role": "user", "content": "AGAIN"},
    ]
    bare = {"type": "function", "function": {"name": "BARE_TOOL"}}
    prompt = chats.prompt(messages=messages, tools=[*TOOLS, bare])
    parts = "RULE_ONE RULE_TWO RULE_THREE BARE_TOOL 10115 RESULT_ONE RESULT_TWO I_WONT AGAIN"
    assert [part for part in parts.split() if part not in prompt] == []
    assert prompt.count("get-tide") >= 2


def test_a_call_that_was_cut_short_may_be_sent_back(chats):
    call = {"id": "a", "function": {"name": "run_code", "arguments": '{"code": "CUT_SH'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "It isn't JSON."}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    assert "CUT_SH" in chats.prompt(messages=messages, tools=TOOLS)


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh"])
def test_every_reasoning_effort_is_taken(chats, effort):
    assert chats.prompt(reasoning_effort=effort, chat_template_kwargs={})


class Guided:
    def __init__(self, chats, **fields):
        self._chats, self._fields = chats, fields
        self.sampling = chats.request(**fields).sampling
        vocabulary = chats.tokenizer.vocabulary
        self._ll_tokenizer = LLTokenizer(
            vocabulary.file.read_text(), eos_token=vocabulary.eos_token_id
        )

    def _matcher(self):
        return LLMatcher(self._ll_tokenizer, self.sampling.grammar, log_level=0)

    @staticmethod
    def _allowed(matcher):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        return bits

    def allows(self, tokens):
        """As on vLLM, where a stop token too must be in the grammar."""
        matcher = self._matcher()
        return all(self._allowed(matcher)[t] and matcher.consume_token(t) for t in tokens)

    def random_answer(self, seed):
        """It leans to markers and to whatever ends a value, so that it gets somewhere."""
        chats, rng, matcher, tokens = self._chats, random.Random(seed), self._matcher(), []
        ends = self.sampling.stop_token_ids
        liked = [*chats.formats.markers.values(), *ends, *chats.spell('"}]),\n')]
        markup = ["\n</parameter>", "</", *chats.formats.calls.openers]
        closers = [chats.encode(text) for text in markup]
        while not (tokens and tokens[-1] in ends):
            assert len(tokens) < 5000, chats.stock.decode(tokens)
            bits, closer = self._allowed(matcher), rng.choice(closers)
            if rng.random() < 0.2 and matcher.validate_tokens(closer) == len(closer):
                step = closer
            else:
                ways_on = [token for token in liked if bits[token]]
                step = [
                    rng.choice(ways_on if ways_on and rng.random() < 0.4 else bits.nonzero()[0])
                ]
            tokens += map(int, step)
            matcher.consume_tokens(tokens[-len(step) :])
        return chats.read(tokens, step=1000, **self._fields)


def calls_only(chats, calls):
    reasoning, _, _ = chats.family.message
    text = chats.stock.decode(output_of(chats, (reasoning, "", calls[: chats.family.calls])))
    # Mistral's older templates add an id, which isn't the model's to choose.
    return chats.encode(re.sub(r', "id": "\w+"', "", text))


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_forced_or_strict_call_is_in_the_familys_own_format(chats, choice):
    guided = Guided(chats, tools=STRICT, tool_choice=choice)
    second = ("run_code", {"code": "", "count": 0, "zip": "null and void"})
    assert guided.allows(calls_only(chats, [CALLS[0], second]))
    for wrong in (
        {"town": 3},
        {"code": "a"},
        {"code": "a", "count": "many"},
        {"code": "a", "count": 1, "town": 3},
        {"code": "a", "count": 1, "options": {"mode": "slow"}},
        {"code": "a", "count": 1, "options": {"town": 3}},
    ):
        assert not guided.allows(calls_only(chats, [("run_code", wrong)])), wrong
    assert not guided.allows(calls_only(chats, [("other", {})])) or choice == "auto"
    plain = output_of(chats, (chats.family.message[0], TEXT, []))
    assert guided.allows(plain) == (choice == "auto")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    pups: list["Dog"] = pydantic.Field(max_length=1)


class Kennel(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    code: str = pydantic.Field(pattern=r"^[A-Z]/\d{2}$")
    note: str | None = pydantic.Field(None, min_length=2, max_length=5)
    sizes: dict[Literal["s", "m"], float]
    counts: dict[str, int]
    place: tuple[int, bool]


KENNEL = {"name": "board", "description": "Do.", "parameters": Kennel.model_json_schema()}


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_whatever_its_grammar_allows_is_read_as_valid_calls(chats, choice):
    tools = [*STRICT, {"type": "function", "function": KENNEL | {"strict": True}}]
    guided = Guided(chats, tools=tools, tool_choice=choice)
    answers = [guided.random_answer(seed) for seed in range(12)]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for _, text, calls in answers:
        assert choice == "auto" or (calls and not text)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
            assert arguments.keys() <= schemas[name]["properties"].keys()
    assert any(calls for _, _, calls in answers)


def test_json_may_follow_reasoning_and_nothing_else(chats):
    guided = Guided(chats, response_format={"type": "json_object"})
    assert guided.allows(output_of(chats, (chats.family.message[0], '{"a": 1}', [])))
    for seed in range(4):
        assert isinstance(json.loads(guided.random_answer(seed)[1]), dict)


def test_a_tool_that_isnt_strict_is_free_beside_one_that_is(chats):
    guided = Guided(chats, tools=[TOOLS[0], STRICT[1]])
    assert guided.allows(calls_only(chats, [("run_code", {"town": 3})]))
    assert not guided.allows(calls_only(chats, [("get-tide", {"town": 3})]))


def test_markers_that_arent_tokens_are_enforced_and_read_all_the_same():
    chats = Chats(replace(FAMILIES["qwen3.5"], ordinary=""))
    guided = Guided(chats, tools=STRICT)
    assert guided.allows(tokens := output_of(chats))
    assert chats.read(tokens, tools=STRICT) == chats.family.message
    assert not guided.allows(calls_only(chats, [("run_code", {"town": 3})]))
    assert chats.checked[0].schema["properties"].keys() == PARAMETERS["properties"].keys()


def test_a_reader_that_is_behind_takes_plain_text_at_once_but_no_stop_token():
    chats, text = chats_of("qwen2.5"), "the ferry to 渡し"
    chats.chunks("Take ", end=None)
    processor, stop = chats.processor, chats.stock.eos_token_id
    processor.state.output += chats.encode(text)
    assert "".join(processor.read_texts()) == text
    assert processor.tokens_read == len(processor.state.output)
    processor.state.output += [*chats.encode(text), stop]
    assert processor.read_texts() is None

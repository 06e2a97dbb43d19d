"""Reading reasoning and tool calls out of an answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.gateway.parsers.config import ParserConfig, Position, ToolSpec
from kvferry.gateway.parsers.event_builder import EventBuilder
from kvferry.gateway.parsers.events import Arguments, CallStart, Reasoning, text_of
from kvferry.gateway.parsers.families import CALLS, HARMONY, REASONING
from kvferry.gateway.parsers.output_parser import FormatParser
from kvferry.gateway.parsers.scanner import Scanner

(HERMES,), (LLAMA3,), (LLAMA4,) = CALLS["hermes"], CALLS["llama3_json"], CALLS["llama4_json"]
(QWEN,), (CODER,), (GLM,) = CALLS["qwen3_xml"], CALLS["qwen3_coder"], CALLS["glm47"]
(GEMMA,), (GPT_OSS,), (KIMI,) = CALLS["gemma4"], CALLS["openai"], CALLS["kimi_k2"]
MISTRAL, _, NEWER_MISTRAL, _ = CALLS["mistral"]
EVERY_FORMAT = [one for formats in CALLS.values() for one in formats if one is not GPT_OSS]
THINK = REASONING["qwen3"]
ODD = '{"text": "a \\"}\\" </tool_call> {", "more": {"n": [1]}}'
TWO = [("f", ODD), ("g.h-2", "{}")]


def parser_for(schema=None, **expected):
    tools = {"f": ToolSpec(schema or {})} if expected.get("calls") else {}
    return FormatParser(ParserConfig(**{"tools": tools} | expected))


def read(pieces, is_cut=False, **expected):
    parser = parser_for(**expected)
    events = [event for piece in pieces for event in parser.add(piece)]
    events += parser.end(is_cut=is_cut)
    calls = [
        (start.name, "".join(e.text for e in events if type(e) is Arguments and e.index == index))
        for index, start in enumerate(e for e in events if type(e) is CallStart)
    ]
    return "".join(e.text for e in events if type(e) is Reasoning), text_of(events), calls


def read_however_cut(text, **expected):
    whole = read([text], **expected)
    assert read(list(text), **expected) == whole
    for cut in range(len(text)):
        assert read([text[:cut], text[cut:]], **expected) == whole
    return whole


@pytest.mark.parametrize("markup", [HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL])
def test_what_a_markup_writes_is_read_back(markup):
    assert read_however_cut(f"I see.\n{markup.write(TWO)}", calls=markup) == ("", "I see.", TWO)
    only_one = read_however_cut(markup.write(TWO), calls=markup, only_one_call=True)
    assert only_one == ("", "", TWO[:1])


@pytest.mark.parametrize(
    ("markup", "text", "content", "calls"),
    [
        (
            HERMES,
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            "",
            [("f", '{"a": 1}')],
        ),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>\n', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}', "", [("f", "{}")]),
        (
            HERMES,
            '<tool_call>{"name":"f","arguments":{}\n</tool_call>\nDone. ',
            "\nDone. ",
            [("f", "{}")],
        ),
        (
            HERMES,
            '<tool_call>\n{"name": "f", "arguments": {"a": "cut sh',
            "",
            [("f", '{"a": "cut sh')],
        ),
        (LLAMA3, ' {"name": "f", "parameters": {}}', "", [("f", "{}")]),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1"}]', "", [("f", "{}")]),
        (
            MISTRAL,
            "[TOOL_CALLS]f{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}",
            "",
            [("f", "{}"), ("g", "{}")],
        ),
    ],
)
def test_calls_as_models_really_write_them(markup, text, content, calls):
    assert read_however_cut(text, calls=markup) == ("", content, calls)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (HERMES, "a < b, and <tool is no call \n"),
        (HERMES, "Use <tool_call> tags."),
        (HERMES, '<tool_call>{"name": 7}</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud800"}'),
        (HERMES, '<tool_call>{"na'),
        (HERMES, '{"name": "f", "arguments": {}}'),
        (LLAMA3, '{"name": "Ada", "age": 36} is a person'),
        (LLAMA3, "[1, 2]"),
        (LLAMA3, '[{"name": "Ada"}]'),
        (LLAMA3, '{"name": "Adam", "parameters": {"lr": 1}} is an optimizer'),
        (LLAMA3, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS] no call here"),
    ],
)
def test_what_isnt_a_call_stays_text(markup, text):
    assert read_however_cut(text, calls=markup) == ("", text, [])


@pytest.mark.parametrize("markup", [HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL])
def test_text_after_a_call_is_kept_whole(markup):
    assert read_however_cut(f"{markup.write(TWO)}\n[1] See", calls=markup) == ("", "\n[1] See", TWO)


def test_arguments_are_passed_on_before_their_end():
    parser = parser_for(calls=HERMES)
    start, *parts = parser.add('<tool_call>{"name": "f", "arguments": {"a')
    assert (start.name, "".join(part.text for part in parts)) == ("f", '{"a')
    assert not parser.out.has_whole_call


@pytest.mark.parametrize(
    ("text", "is_open", "reasoning", "content"),
    [
        ("\n<think>a < b</think>So.", False, "a < b", "So."),
        ("Hm.</think>So </think>", True, "Hm.", "So </think>"),
        ("<think>Hm.</thi", True, "Hm.</thi", ""),
        (" No <think> here", False, "", " No <think> here"),
        ("<th", False, "", "<th"),
        ("<think>\n a\n\nb \n</think>\n\n  code\n", False, " a\n\nb ", "  code\n"),
    ],
)
def test_reasoning_is_split_off(text, is_open, reasoning, content):
    position = Position.IN_REASONING if is_open else Position.TURN_START
    split = read_however_cut(text, reasoning=THINK, position=position)
    assert split == (reasoning, content, [])


def test_a_call_that_is_only_thought_of_isnt_made():
    call = HERMES.write(TWO[:1])
    both = {"reasoning": REASONING["qwen3"], "calls": HERMES}
    assert read_however_cut(f"<think>{call}</think>\n\n{call}", **both) == (call, "", TWO[:1])


BITS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", '"name": "f"']
BITS += ['{"name": "f", "arguments": ', *'{}[], "\\x']


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(BITS)), st.sampled_from([HERMES, LLAMA3, MISTRAL]))
def test_any_text_is_read_and_none_is_lost_unless_it_holds_a_call(bits, markup):
    _, content, calls = read(bits, calls=markup)
    assert calls or content == "".join(bits)


def every_bit_of(format):
    return [*filter(None, format.markup), "f", '{"a": 1}', *'{}[](),:="\\ \n']


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.data(), st.sampled_from(EVERY_FORMAT), st.booleans())
def test_any_jumble_of_markup_is_read_the_same_however_it_is_cut(data, format, is_cut):
    bits = data.draw(st.lists(st.sampled_from(["<think>", "</think>", *every_bit_of(format)])))
    text = data.draw(st.sampled_from(["", format.write([("f", {"a": "b"})])[:-12]])) + "".join(bits)
    options = {"calls": format, "reasoning": THINK, "is_cut": is_cut}
    assert read(list(text), **options) == read([text], **options)


def call(arguments):
    return HERMES.write([("f", arguments)])


@pytest.mark.parametrize(
    ("broken", "arguments"),
    [
        ('{"name": "f", "arguments": {"a": 1}', '{"a": 1}'),
        ('{"name": "f", "arguments": {"a": {"b": 1}', '{"a": {"b": 1}'),
        ('{"name": "f", "arguments": {"a": "b}}', '{"a": "b}}'),
    ],
)
def test_a_call_that_lacks_a_brace_or_a_quote_ends_at_its_marker(broken, arguments):
    text = f"<tool_call>{broken}</tool_call>\n{call('{}')}"
    assert read_however_cut(text, calls=HERMES) == ("", "", [("f", arguments), ("f", "{}")])


def test_a_call_that_lacks_its_closer_ends_at_the_next():
    text = '<tool_call>{"name": "f", "arguments": {"a": 1' + call("{}")
    assert read_however_cut(text, calls=HERMES) == ("", "", [("f", '{"a": 1'), ("f", "{}")])


def test_calls_that_end_an_unclosed_thought_are_made():
    text = f"<think>Not {call('{}')}, but:\n{HERMES.write(TWO)}\n"
    both = {"reasoning": THINK, "calls": HERMES}
    assert read_however_cut(text, **both) == (f"Not {call('{}')}, but:", "", TWO)
    assert read_however_cut(text, is_cut=True, **both) == (text[7:-1], "", [])


def test_reasoning_goes_on_streaming_after_a_call_in_it():
    parser = parser_for(reasoning=THINK, calls=HERMES)
    events = parser.add(f"<think>I could write {call('{}')} but")
    assert "".join(event.text for event in events) == f"I could write {call('{}')} but"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", '"007"'),
        ({"type": "string"}, "12", '"12"'),
        ({"type": "string"}, '  {"a": 1}\n', '"  {\\"a\\": 1}\\n"'),
        ({"type": "string"}, "", '""'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"$ref": "#/$defs/n"}, " 12 ", "12"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "False", "false"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "12", '"12"'),
        ({"type": ["string", "array"]}, "[a link](b)", '"[a link](b)"'),
        ({"type": "array"}, "['it\\'s \\xe9', True, (1, 2),]", '["it\'s é", true, [1, 2]]'),
        ({"type": "object"}, '{"\\ud83d\\udea2": "\\ud83d\\d"', '{"🚢": "\ufffd\\\\d"}'),
        ({}, "[1]", "[1]"),
        ({}, "text", '"text"'),
    ],
)
def test_a_raw_value_gets_the_type_that_its_schema_gives(schema, written, value):
    whole = {"properties": {"a": schema}, "$defs": {"n": {"type": "integer"}}}
    for format in (QWEN, GLM):
        text = format.write([("f", {"a": written})])
        assert read_however_cut(text, calls=format, schema=whole)[2] == [("f", f'{{"a": {value}}}')]


@pytest.mark.parametrize(
    ("format", "text", "content"),
    [
        (QWEN, "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", ""),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>", ""),
        (CODER, "So:\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>", "So:"),
        (GLM, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", ""),
        (GEMMA, '<|tool_call>call:f{ "a" : 1, }<tool_call|>', ""),
        (GEMMA, "<|tool_call>call:f{a:1<tool_call|>", ""),
        (KIMI, '<|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {"a": 1}', ""),
        (LLAMA4, '<|python_start|>{"name": "f", "parameters": {"a": 1}}<|python_end|>', ""),
        (LLAMA4, "[f(a=1)]", ""),
        (LLAMA4, "So:<|python_start|>[f(a=1)]<|python_end|>", "So:"),
    ],
)
def test_other_ways_in_which_a_familys_models_write_a_call(format, text, content):
    assert read_however_cut(text, calls=format) == ("", content, [("f", '{"a": 1}')])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (QWEN, "<function=f>\n</function>"),
        (CODER, "<function=other>\n</function>"),
        (GLM, "Use <tool_call> tags."),
        (LLAMA4, "[other(a=1)]"),
    ],
)
def test_what_lacks_its_opener_or_its_arguments_stays_text(format, text):
    assert read_however_cut(text, calls=format) == ("", text, [])


def test_gpt_oss_may_announce_a_call_and_name_its_recipient_after_the_channel():
    messages = [
        "<|channel|>analysis<|message|>Hm.",
        '<|channel|>analysis to=browser.search<|message|>{"q": 1}',
        "<|channel|>commentary<|message|>I use to=functions.g",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
    ]
    text = "<|end|><|start|>assistant".join(messages)
    assert read_however_cut(text, reasoning=HARMONY, calls=GPT_OSS) == (
        'Hm.\n{"q": 1}',
        "I use to=functions.g",
        [("f", '{"a": 1}')],
    )


def test_gemma_may_reason_again_after_text():
    text = "<channel|>One.<|channel>thought\nHm.\n<channel|> Two."
    assert read_however_cut(text, reasoning=REASONING["gemma4"]) == ("Hm.", "One. Two.", [])


def test_gpt_oss_may_write_about_the_end_of_a_call_where_it_has_no_tools():
    text = "It ends with <|call|>, a token."
    assert read([HARMONY.answer_opener, text], reasoning=HARMONY) == ("", text, [])


def test_a_thought_that_repeats_a_call_has_each_read_once(monkeypatch):
    seen = []
    monkeypatch.setattr(EventBuilder, "arguments", lambda _, text: seen.append(text))
    monkeypatch.setattr(EventBuilder, "end_call", lambda _, is_cut: None)
    thought = f"{call('{}') * 100} No."
    assert read([f"<think>{thought}"], reasoning=THINK, calls=HERMES) == (thought, "", [])
    assert "".join(seen) == "{}" * 100


def test_looking_far_ahead_doesnt_copy_the_text_for_each_piece():
    scan = Scanner()
    scan.start(scan.attempt(scan.until(("end",), lambda _: None), only_looks=True))
    for _ in range(1000):
        scan.add("piece ")
        assert len(scan._text) <= len("piece ")
    scan.add("end")
    assert (scan.position, scan._text) == (0, "piece " * 1000 + "end")


def test_a_spare_brace_after_a_call_leaks_no_markup():
    text = '<tool_call>{"name": "f", "arguments": {}}}\n</tool_call>\n' + call("{}")
    assert read_however_cut(text, calls=HERMES) == ("", "", [("f", "{}")] * 2)


def test_a_value_that_lacks_its_closer_ends_at_the_next_argument():
    text = QWEN.write([("f", {"a": "x", "b": 1})]).replace("</parameter>\n", "", 1)
    assert read_however_cut(text, calls=QWEN) == ("", "", [("f", '{"a": "x", "b": 1}')])


def test_gpt_oss_keeps_an_answer_whose_header_has_no_end():
    assert read_however_cut("<|channel|>final{}", reasoning=HARMONY) == ("", "{}", [])

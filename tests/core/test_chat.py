"""Reading reasoning and tool calls out of an answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.chat.markup import HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL, REASONING, call_markup
from kvferry.chat.reading import Expected, Reader
from kvferry.chat.said import Said

ODD = '{"text": "a \\"}\\" </tool_call> {", "more": {"n": [1]}}'
TWO = [("f", ODD), ("g.h-2", "{}")]


def read(pieces, **expected):
    reader, whole = Reader(Expected(functions={"f"}, **expected)), Said()
    for piece in pieces:
        whole.add(reader.add(piece, is_last=False))
    whole.add(reader.add("", is_last=True))
    return whole.reasoning, whole.content, [(call.name, call.arguments) for call in whole.calls]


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
    reader = Reader(Expected(calls=HERMES))
    (part,) = reader.add('<tool_call>{"name": "f", "arguments": {"a', is_last=False).calls
    assert (part.name, part.arguments) == ("f", '{"a')
    assert not reader.has_calls


@pytest.mark.parametrize(
    ("text", "is_open", "reasoning", "content"),
    [
        ("\n<think>a < b</think>So.", False, "a < b", "So."),
        ("Hm.</think>So </think>", True, "Hm.", "So </think>"),
        ("<think>Hm.</thi", True, "Hm.</thi", ""),
        (" No <think> here", False, "", " No <think> here"),
        ("<th", False, "", "<th"),
    ],
)
def test_reasoning_is_split_off(text, is_open, reasoning, content):
    split = read_however_cut(text, reasoning=REASONING["qwen3"], reasoning_is_open=is_open)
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


@pytest.mark.parametrize(
    ("template", "markup"),
    [
        ("{{ messages }}", HERMES),
        ("{{ tools }} <tool_call>", HERMES),
        ("{{ tools }} <tool_call><function=", None),
        ("{{ tools }} <|start_header_id|>", LLAMA3),
        ("{{ tools }} [TOOL_CALLS]", MISTRAL),
        ("{{ tools }} [TOOL_CALLS] [ARGS]", NEWER_MISTRAL),
        ("{{ tools }} <|channel|>", None),
    ],
)
def test_the_markup_is_told_from_the_template(template, markup):
    assert call_markup("auto", template) is markup

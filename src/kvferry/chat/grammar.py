"""Grammars, in llguidance's Lark, for answers that must be JSON or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from kvferry.chat.markup import CallMarkup, ReasoningMarkup
from kvferry.chat.reading import Expected

Schema = dict[str, Any]

# Where space is free, a model that would rather stop can write nothing else until `max_tokens`.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
_ANY_TEXT = r"/(?s:.*)/"


def why_unusable(schema: Schema) -> str:
    """Empty if it is fine."""
    try:
        problem = LLMatcher.validate_grammar(f"start: {_json_rule(schema)}")
    except RecursionError:
        return "it is nested too deeply"
    # It gives a place in our grammar, and quotes that in the lines after the first.
    return re.sub(r"^at \d+\(\d+\): ", "", problem.partition("\n")[0])


def make_grammar(
    expected: Expected,
    answer: Schema | None,
    functions: Mapping[str, Schema],
    tokens: Mapping[str, int],
) -> str:
    """Any reasoning, and then either `answer` or calls. `tokens` are the markers that have one."""
    rules: list[str] = []
    bodies = []
    if answer is not None:
        bodies.append("answer")
        rules.append(f"answer: {_json_rule(answer)}")
    if functions and expected.calls:
        bodies.append("calls")
        rules += _calls(expected.calls, functions, tokens, only_one=expected.only_one_call)
    start = f"({' | '.join(bodies)})"
    if expected.reasoning:
        rules += _reasoning(expected.reasoning, tokens)
        opener = _literal(expected.reasoning.opener, tokens)
        start = f"thought {start}" if expected.reasoning_is_open else f"({opener} thought)? {start}"
    return "\n".join([f"start: {start}", *rules])


def _calls(
    markup: CallMarkup,
    functions: Mapping[str, Schema],
    tokens: Mapping[str, int],
    *,
    only_one: bool,
) -> list[str]:
    before, between, after = (
        _literal(text, tokens) for text in (markup.before, markup.between, markup.after)
    )
    more = "" if only_one else f"({between} call)*"
    calls, rules = [], []
    for number, (name, schema) in enumerate(functions.items()):
        head, tail = (_literal(text, tokens) for text in markup.around_arguments(name))
        calls.append(f"{head} arguments_{number} {tail}")
        rules.append(f"arguments_{number}: {_json_rule(schema)}")
    return [f"calls: {before} call {more} {after}", f"call: {' | '.join(calls)}", *rules]


def _reasoning(markup: ReasoningMarkup, tokens: Mapping[str, int]) -> list[str]:
    closer, gap = _literal(markup.closer, tokens), r"/\n{1,2}/?"
    if markup.closer in tokens:
        return [f"thought: {_ANY_TEXT} {closer} {gap}"]
    return [f"thought: until_closer {gap}", f"until_closer[lazy]: {_ANY_TEXT} {closer}"]


def _literal(text: str, tokens: Mapping[str, int]) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(
        f"<[{tokens[part]}]>" if part in tokens else json.dumps(part, ensure_ascii=False)
        for part in parts
        if part
    )


def _json_rule(schema: Schema) -> str:
    whole = _known_formats(schema) | {"x-guidance": _ON_ONE_LINE}
    return f"%json {json.dumps(whole, ensure_ascii=False)}"


def _known_formats(part: Any) -> Any:
    """A format is only a hint in JSON Schema, but llguidance refuses one that it doesn't know."""
    if isinstance(part, list):
        return [_known_formats(item) for item in part]
    if not isinstance(part, dict):
        return part
    return {
        key: value if key in ("const", "enum") else _known_formats(value)
        for key, value in part.items()
        if not (key == "format" and isinstance(value, str) and value not in _FORMATS)
    }

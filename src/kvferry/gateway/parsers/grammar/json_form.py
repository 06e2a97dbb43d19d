"""The grammar of `output.py` as JSON Schemas and their markup, for upstreams without Lark."""

import json

from kvferry.gateway.parsers.config import ParserConfig, Position
from kvferry.gateway.parsers.formats import ReasoningFormat
from kvferry.gateway.parsers.schema import Schema
from kvferry.protocol.types import JsonBranch, JsonForm


def make_json_form(config: ParserConfig, answer: Schema | None, *, is_streamed: bool) -> JsonForm:
    """The form allows one call, whose arguments are JSON in any family."""
    format, position = config.reasoning or ReasoningFormat("", ""), config.position
    opener = "" if position in (Position.ANSWER_START, Position.IN_ANSWER) else format.answer_opener
    branches, starts = [], []
    if answer is not None:
        closer = format.answer_closer + format.turn_closer
        branches.append(JsonBranch(json.dumps(answer), opener, closer))
    if calls := config.calls:
        empty_answer = opener + format.answer_closer if format.answer_closer else ""
        starts = [empty_answer + variant.before + variant.head for variant in calls.variants]
        neck = calls.neck.replace("<ID>", "a1b2c3d4e" if calls.ids == "mistral" else "0")
        closer = calls.tail + calls.after + format.turn_closer
        branches += [
            JsonBranch(json.dumps(tool.grammar_schema), starts[0] + name + neck, closer, name)
            for name, tool in config.tools.items()
        ]
    return JsonForm(
        tuple(branches),
        is_streamed,
        tuple(starts),
        format.opener if position is Position.TURN_START else "",
        format.closer if position in (Position.TURN_START, Position.IN_REASONING) else "",
    )

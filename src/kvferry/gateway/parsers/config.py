"""What a parser must know of a request: the model's formats, the tools, where the prompt ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from kvferry.gateway.parsers.formats import CallFormat, ReasoningFormat
from kvferry.gateway.parsers.schema import Schema


class Position(Enum):
    """Where in the assistant's turn the prompt ends."""

    TURN_START = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    ANSWER_START = auto()
    IN_ANSWER = auto()


@dataclass(frozen=True)
class ToolSpec:
    schema: Schema
    is_custom: bool = False
    """Its input is free text, which the model writes as the one argument of a function."""
    grammar_schema: Schema = field(default_factory=lambda: {"type": "object"})
    """The schema that a grammar enforces on its arguments."""
    checked_schema: Schema | None = None
    """The schema that they are checked against afterwards, since an engine may lack grammars."""


@dataclass(frozen=True)
class ParserConfig:
    reasoning: ReasoningFormat | None = None
    position: Position = Position.TURN_START
    calls: CallFormat | None = None
    tools: Mapping[str, ToolSpec] = field(default_factory=dict)
    only_these_tools: bool = False
    only_one_call: bool = False
    is_json: bool = False
    takes_json_arguments: bool = False
    """Arguments may be JSON whatever the family's notation, since an upstream forces only JSON."""

    @property
    def markup(self) -> list[str]:
        formats = (self.reasoning, self.calls)
        return [text for format in formats if format for text in format.markup]


def position_after(prompt: str, format: ReasoningFormat | None) -> Position:
    """Some chat templates begin the reasoning for the model, and some end it too."""
    if not format:
        return Position.TURN_START
    tail = prompt.rstrip()
    if format.answer_opener and tail.endswith(format.answer_opener):
        return Position.ANSWER_START
    if tail.endswith(format.opener):
        return Position.IN_REASONING
    if tail.endswith(format.closer) and not format.answer_opener:
        return Position.AFTER_REASONING
    return Position.IN_REASONING if format.may_skip_opener else Position.TURN_START

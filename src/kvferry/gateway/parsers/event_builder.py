"""Turning what a parser finds into events, by the rules that hold for every format."""

from typing import NamedTuple

from kvferry.gateway.parsers.config import ParserConfig, ToolSpec
from kvferry.gateway.parsers.events import Arguments, CallStart, Event, Reasoning, Text
from kvferry.gateway.parsers.scanner import TOKEN, Scanner
from kvferry.gateway.parsers.schema import Schema
from kvferry.gateway.parsers.tool_arguments import read_first_string

_UNKNOWN_TOOL = ToolSpec({})


class StrictCall(NamedTuple):
    name: str
    schema: Schema
    arguments: str


class EventBuilder:
    def __init__(self, config: ParserConfig) -> None:
        self.events: list[Event] = []
        self.is_reasoning = False
        self.has_whole_call = False
        self.strict_calls: list[StrictCall] = []
        self.violation: str | None = None
        """How a call broke the request's rules, where no grammar held the model to them."""
        self._config = config
        self._calls = 0
        self._held_space = ""
        self._is_after_call = False
        self._has_reasoned = False
        self._held_newlines = ""

    def text(self, text: str) -> None:
        """Space is held back while a call may follow, since it would belong to the markup."""
        text = text.replace(TOKEN, "")
        body = text.rstrip() if self._config.tools else text
        if body:
            self.events.append(Text(self._held_space + body))
            self._held_space, self._is_after_call = "", False
        self._held_space += text[len(body) :]

    def start_reasoning(self) -> None:
        self.is_reasoning = True
        self._held_newlines = "\n" if self._has_reasoned else ""

    def reasoning(self, text: str) -> None:
        """The line breaks around reasoning belong to the markup."""
        text = text.replace(TOKEN, "")
        if not self._has_reasoned:
            text = text.lstrip("\n")
        if body := text.rstrip("\n"):
            self.events.append(Reasoning(self._held_newlines + body))
            self._held_newlines, self._has_reasoned = "", True
        self._held_newlines += text[len(body) :]

    def end_reasoning(self) -> None:
        self.is_reasoning = False

    def start_call(self, name: str) -> None:
        config = self._config
        self._name, self._tool = name, config.tools.get(name, _UNKNOWN_TOOL)
        self._written: list[str] = []
        self._held_space, self._is_after_call, self.has_whole_call = "", True, False
        self._is_dropped = config.only_one_call and self._calls > 0
        if self._is_dropped:
            return
        if config.only_these_tools and name not in config.tools:
            self.violation = "The model called a tool that tool_choice doesn't allow."
        self.events.append(CallStart(self._calls, name, self._tool.is_custom))
        self._calls += 1
        if self._tool.is_custom:
            self._input = Scanner()
            self._input.start(read_first_string(self._input, self._add_arguments))

    def arguments(self, text: str) -> None:
        if self._is_dropped or not (text := text.replace(TOKEN, "")):
            return
        self._written.append(text)
        (self._input.add if self._tool.is_custom else self._add_arguments)(text)

    def end_call(self, *, is_cut: bool) -> None:
        self.has_whole_call = self._is_dropped or not is_cut
        if self._is_dropped or is_cut:
            return
        if not self._written:
            self.arguments("{}")
        if schema := self._tool.checked_schema:
            self.strict_calls.append(StrictCall(self._name, schema, "".join(self._written)))

    def end(self) -> None:
        if self._held_space and not self._is_after_call:
            self.events.append(Text(self._held_space))

    def _add_arguments(self, text: str) -> None:
        self.events.append(Arguments(self._calls - 1, text, self._tool.is_custom))

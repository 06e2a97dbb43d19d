"""Reading an answer by the checkpoint's own `response_template`, with transformers' parser.

That parser gives a call only once it is whole, and has no grammars. So it is for formats that
`families` lacks.
"""

import json
from collections.abc import Callable
from typing import Any

from kvferry.gateway.parsers.config import ParserConfig
from kvferry.gateway.parsers.formats import as_text
from kvferry.gateway.parsers.output_parser import OutputParser
from kvferry.gateway.parsers.scanner import TOKEN

MakeParser = Callable[[str], Any]
"""transformers' `ResponseParser`, from the text before what it will be fed."""

REASONING_FIELDS = frozenset({"reasoning_content", "reasoning", "thinking"})
CALLS_FIELD = "tool_calls"
_PARSE_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


def markup_of(template: dict[str, Any]) -> str:
    """A text with all of the template's markers, without the escapes of regular expressions."""
    return json.dumps(template, ensure_ascii=False).replace("\\", "")


class ResponseTemplateParser(OutputParser):
    def __init__(self, config: ParserConfig, make: MakeParser, prompt: str, prefill: str) -> None:
        """`prompt` ends with `prefill`, which is the client's."""
        super().__init__(config)
        self._takes_calls = bool(config.tools)
        self._call_text = ""
        self._is_cut = False
        self._follows_markup = not prefill
        self._parser = make(prompt)
        # What it still holds back of the prefill would come out again with the answer.
        given = "".join(event.get("text", "") for event in self._parser.initial_events)
        self._repeated = "" if given else prefill
        self._take([event for event in self._parser.initial_events if "text" not in event])
        self.out.events.clear()

    def _add(self, text: str) -> None:
        text = text.replace(TOKEN, "")
        self._try(lambda: self._parser.feed(text), text)

    def _end(self, is_cut: bool, stop_marker: str) -> None:
        self._is_cut = is_cut
        self._try(lambda: self._parser.feed(stop_marker), "")
        self._try(lambda: self._parser.finalize()[1], "")

    def _try(self, parse: Callable[[], list[dict[str, Any]]], text: str) -> None:
        """transformers stops at a call that it can't parse. That call and the rest become text."""
        if self._parser:
            try:
                self._take(parse())
                return
            except _PARSE_ERRORS:
                self._parser, text = None, self._call_text + text
        self.out.text(text)

    def _take(self, events: list[dict[str, Any]]) -> None:
        out = self.out
        for event in events:
            field, text = event["field"], event.get("text", "")
            if self._repeated and text:
                text, self._repeated = text.removeprefix(self._repeated), ""
            if field in REASONING_FIELDS:
                if event["type"] == "region_open":
                    out.start_reasoning()
                out.reasoning(text)
                if event["type"] == "region_close":
                    out.end_reasoning()
            elif field == CALLS_FIELD:
                self._call_text += text
                if "value" in event:
                    self._take_calls(event["value"])
            elif field == "content" and (shown := self._without_markup(text)):
                out.text(shown)

    def _without_markup(self, text: str) -> str:
        if self._follows_markup:
            text = text.lstrip("\n")
            self._follows_markup = not text
        return text

    def _take_calls(self, value: Any) -> None:
        functions = [c.get("function", c) for c in (value if isinstance(value, list) else [value])]
        calls = [(str(one["name"]), as_text(one.get("arguments") or {})) for one in functions]
        json.dumps(calls, ensure_ascii=False).encode()  # An escape may have spelt half a character.
        if not self._takes_calls or self._is_cut:
            self.out.text(self._call_text)
        else:
            for name, arguments in calls:
                self.out.start_call(name)
                self.out.arguments(arguments)
                self.out.end_call(is_cut=False)
        self._call_text = ""

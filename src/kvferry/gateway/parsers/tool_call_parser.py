"""Parsing tool calls, in any family's format. Text that only looks like a call is left unread."""

import json
import re

from kvferry.gateway.parsers.config import ParserConfig
from kvferry.gateway.parsers.event_builder import EventBuilder
from kvferry.gateway.parsers.formats import (
    CallFormat,
    LiteralArguments,
    TaggedArguments,
    as_text,
    words,
)
from kvferry.gateway.parsers.scanner import TOKEN, Reading, Scanner
from kvferry.gateway.parsers.tool_arguments import CallBounds, read_json, read_literal, read_tagged

_KEYS = ("arguments", "parameters")
_JSON_HEAD = re.compile(rf'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:{"|".join(_KEYS)})"\s*:\s*')
_NAME = re.compile(r"[\w.-]*")
_SPARE_BRACKETS = re.compile(r"[\s}\]]*")


def read_calls(
    scan: Scanner, config: ParserConfig, out: EventBuilder, *, is_announced: bool = True
) -> Reading[bool]:
    """Read consecutive calls. Unless `is_announced`, the first must be to a known tool."""
    assert config.calls
    for format in config.calls.variants:
        reader = _ToolCallParser(scan, format, config, out)
        if (yield from reader.read(is_announced and not format.opener_is_text)):
            return True
    return False


class _ToolCallParser:
    def __init__(
        self, scan: Scanner, format: CallFormat, config: ParserConfig, out: EventBuilder
    ) -> None:
        self._scan = scan
        self._format = format
        self._tools = config.tools
        self._takes_json = config.takes_json_arguments
        self._out = out
        self._tail = format.tail.removeprefix("}") if format.is_json_object else format.tail
        followers = (*format.openers, *words(format.after), *words(self._tail))
        markers = tuple(filter(None, (format.closer, *format.openers)))
        closers = (format.closer, self._tail.rstrip("\n"), f"\n{self._tail}".rstrip("\n"))
        self._bounds = CallBounds(markers, closers if format.closer else (), followers)

    def read(self, takes_any_name: bool) -> Reading[bool]:
        scan, format = self._scan, self._format
        if not (head := (yield from scan.attempt(self._head(format.before, takes_any_name)))):
            return False
        while head:
            yield from self._rest(*head)
            head = yield from scan.attempt(self._head(format.between, takes_any_name=True))
        yield from scan.expect(format.after)
        return True

    def _head(self, lead: str, takes_any_name: bool) -> Reading[tuple[str, str | None] | None]:
        """Read the name, and the arguments too if a JSON object has them before it."""
        scan, format = self._scan, self._format
        if format.may_skip_opener:
            while (yield from scan.sees(format.openers)):
                yield from scan.space()
                yield from scan.take(*format.openers)
        yield from scan.expect(lead)
        if format.is_json_object:
            head = yield from self._json_head()
        else:
            name = yield from self._name()
            head = (name, None) if name else None
        return head if head and (takes_any_name or head[0] in self._tools) else None

    def _json_head(self) -> Reading[tuple[str, str | None] | None]:
        scan, opening = self._scan, self._format.head.removesuffix('{"name": "')
        if not ((yield from scan.expect(opening)) and (yield from scan.sees(("{",)))):
            return None
        yield from scan.space()
        if name := (yield from scan.attempt(self._name_before_arguments())):
            return name, None
        parts: list[str] = []
        yield from read_json(scan, self._bounds, parts.append)
        return _as_call("".join(parts).replace(TOKEN, ""))

    def _name_before_arguments(self) -> Reading[str | None]:
        scan = self._scan
        yield from scan.take("{")
        head = _JSON_HEAD.fullmatch((yield from scan.text_until(("{", "}", *self._bounds.markers))))
        return head[1] if head and (yield from scan.sees(("{",))) else None

    def _name(self) -> Reading[str | None]:
        scan, format = self._scan, self._format
        if not (yield from scan.expect(format.head)):
            return None
        yield from scan.space()
        name = yield from scan.run_of(_NAME)
        before_id, has_id, after_id = format.neck.partition("<ID>")
        if (yield from scan.expect(before_id)) and has_id:
            yield from scan.run_of(_NAME)
        yield from scan.expect(after_id)
        match format.arguments:
            case TaggedArguments(parts=[opener, *_]):
                starts = (opener, *words(format.tail))
            case LiteralArguments(brackets):
                starts = (brackets[0], format.closer)
            case None:
                starts = ("{", format.closer)
        is_call = (yield from scan.sees(starts)) or (yield from self._sees_json())
        return name if is_call else None

    def _sees_json(self) -> Reading[bool]:
        return self._takes_json and (
            yield from self._scan.attempt(self._json_start(), only_looks=True)
        )

    def _json_start(self) -> Reading[bool]:
        """A notation that has braces too has no quotes around its keys."""
        return (yield from self._scan.expect("{")) and (yield from self._scan.sees(('"', "}")))

    def _rest(self, name: str, arguments: str | None) -> Reading[None]:
        scan, out = self._scan, self._out
        out.start_call(name)
        if arguments is None:
            yield from self._arguments(name)
        else:
            out.arguments(arguments)
        # With no more text after the arguments, they may have been cut short.
        out.end_call(is_cut=(yield from scan.sees((), or_end=True)) and scan.is_cut)
        if self._format.is_json_object and arguments is None:
            if (yield from scan.sees((",",))):  # more fields, such as an id
                yield from read_json(scan, self._bounds, lambda _: None, depth=1)
            else:
                yield from scan.expect("}")
        for word in (*words(self._tail), self._format.closer):
            yield from scan.attempt(self._after_spare_brackets(word))

    def _after_spare_brackets(self, markup: str) -> Reading[bool]:
        if markup:
            yield from self._scan.run_of(_SPARE_BRACKETS)
        return (yield from self._scan.expect(markup))

    def _arguments(self, name: str) -> Reading[None]:
        scan, bounds, sink = self._scan, self._bounds, self._out.arguments
        yield from scan.space()
        format = self._format.arguments
        match None if format and (yield from self._sees_json()) else format:
            case TaggedArguments() as tags:
                schema = tool.schema if (tool := self._tools.get(name)) else {}
                yield from read_tagged(scan, tags, bounds, schema, sink)
            case LiteralArguments() as notation:
                yield from read_literal(scan, notation, bounds, sink)
            case None:
                yield from read_json(scan, bounds, sink)


def _as_call(written: str) -> tuple[str, str] | None:
    """Parse a whole JSON call whose fields are in another order, or that has no arguments."""
    try:
        fields = json.loads(written)
        name, arguments = fields.pop("name"), next((fields[k] for k in _KEYS if k in fields), None)
        if not isinstance(name, str) or not name or (arguments is None and fields.keys() - _KEYS):
            return None
        text = as_text(arguments or {})
        (name + text).encode()  # An escape may have spelt half a character.
    except (ValueError, KeyError, RecursionError):
        return None
    return name, text

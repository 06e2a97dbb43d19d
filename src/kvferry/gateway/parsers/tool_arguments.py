"""Parsing a tool call's arguments in any format, and streaming them as JSON."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from kvferry.gateway.parsers.formats import LiteralArguments, TaggedArguments, words
from kvferry.gateway.parsers.scanner import Reading, Scanner, Sink
from kvferry.gateway.parsers.schema import Schema
from kvferry.gateway.parsers.schema.types import argument_types, json_type

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\"'\\/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_LONGEST_SCALAR = 40


@dataclass(frozen=True)
class CallBounds:
    """The markers at which a call ends, even if its arguments haven't."""

    markers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    """Inside a string only these do, and only before one of `followers` or at the very end.
    Anywhere else in a string, the model is writing about them."""
    followers: tuple[str, ...] = ()

    def until(self, scan: Scanner, own: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """In a string: pass on the text before one of `own`. None if the call ends first."""
        while (found := (yield from scan.until((*own, *self.closers), sink))) in self.closers:
            assert found
            if (yield from scan.attempt(self._is_followed(scan, found), only_looks=True)):
                return None
            yield from scan.take(found)
            sink(found)
        return found

    def _is_followed(self, scan: Scanner, closer: str) -> Reading[bool]:
        yield from scan.take(closer)
        return (yield from scan.sees(self.followers, or_end=True))


def read_json(scan: Scanner, bounds: CallBounds, sink: Sink, depth: int = 0) -> Reading[bool]:
    """Pass on a JSON object as it is written. Returns whether it was complete."""
    while (found := (yield from scan.until(('"', "{", "}", *bounds.markers), sink))) in (*'"{}',):
        sink((yield from scan.read(1)))
        if found == '"':
            while (found := (yield from bounds.until(scan, ('"', "\\"), sink))) == "\\":
                sink((yield from scan.read(2)))
            if not found:
                return False
            sink((yield from scan.read(1)))
        elif not (depth := depth + (1 if found == "{" else -1)):
            return True
    return False


def read_tagged(
    scan: Scanner, format: TaggedArguments, bounds: CallBounds, schema: Schema, sink: Sink
) -> Reading[None]:
    opener, *middles, closer = format.parts
    closers = (closer.rstrip("\n"), closer.strip("\n"))
    in_value = CallBounds(
        closers=(*closers, *bounds.closers), followers=(opener, *bounds.followers)
    )
    separator = "{"
    while (yield from scan.expect(opener)):
        fields = []
        for middle in middles:
            fields.append((yield from scan.text_until((words(middle)[0], *bounds.markers))))
            yield from scan.expect(middle)
        if middles[-1].endswith("\n"):
            yield from scan.take("\n")
        key, *word = (field.strip() for field in fields)
        stated = {type for type, its_word in format.type_words.items() if [its_word] == word}
        sink(f"{separator}{_quoted(key)}: ")
        separator = ", "
        value = Scanner()
        value.start(_read_value(value, stated or argument_types(schema, key), sink))
        early = yield from in_value.until(scan, format.early_openers, value.add)
        if not (early or (yield from scan.take(*closers))) and scan.is_cut:
            return
        value.close(is_cut=False)
    if separator != "{" and not ((yield from scan.sees((), or_end=True)) and scan.is_cut):
        sink("}")


def _read_value(scan: Scanner, types: Collection[str], sink: Sink) -> Reading[None]:
    """Convert raw text to one of `types`. It is held back only while the type is in doubt."""
    others = set(types) - {"string"}
    start = (yield from scan.peek(_LONGEST_SCALAR)) if others else ""
    container = {"{": "object", "[": "array"}.get(start.lstrip()[:1])
    if container in others and "string" not in types:
        yield from read_literal(scan, None, CallBounds(), sink)
    elif container in others or (others and (scan.is_over or "string" not in types)):
        sink(_typed((yield from scan.text_until(())), types))
    else:
        sink('"')
        yield from scan.until((), lambda text: sink(_escaped(text)))
        sink('"')


def _typed(text: str, types: Collection[str]) -> str:
    """Encode text as a JSON string, unless it is also a value of another allowed type."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        type = json_type(json.loads(literal, parse_constant=_refuse))
        is_allowed = type in types or (type == "integer" and "number" in types)
        if type != "string" and (is_allowed or "string" not in types):
            return literal
    return _quoted(text)


def read_literal(
    scan: Scanner, format: LiteralArguments | None, bounds: CallBounds, sink: Sink
) -> Reading[None]:
    """Read an object or a list in JSON, in Python's notation, or in `format`."""
    raw_quote = format.raw_quote if format else None
    assigns = (":", format.assign if format else ":")
    stack: list[str] = []
    wants_key, separator = False, ""
    while not (yield from scan.sees(bounds.markers, or_end=True)):
        yield from scan.space()
        found = yield from scan.take(*"{[()]},\"'", *assigns, raw_quote or "")
        if found in assigns:
            wants_key, separator = False, ": "
        elif found == ",":
            wants_key, separator = stack[-1] == "}", ", "
        elif found in (*")]}",):
            sink(('""' if separator == ": " else "") + stack.pop())
            wants_key, separator = False, ""
            if not stack:
                return
        else:
            sink(separator)
            separator = ""
            if found in _CLOSERS:
                wants_key = found == "{" or (found == "(" and not stack)
                sink("{" if wants_key else "[")
                stack.append("}" if wants_key else "]")
            elif found:
                yield from _read_quoted(scan, found, found == raw_quote, bounds, sink)
            else:
                ends = (*",)]}", *(assigns if wants_key else ()), *bounds.markers)
                word = (yield from scan.text_until(ends)).strip()
                sink(_quoted(word) if wants_key else _typed(word, ()))
    if not scan.is_cut:
        sink(('""' if separator == ": " else "") + "".join(reversed(stack)))


def _read_quoted(
    scan: Scanner, quote: str, is_raw: bool, bounds: CallBounds, sink: Sink
) -> Reading[None]:
    def pass_on(text: str) -> None:
        sink(_escaped(text))

    sink('"')
    if is_raw:
        yield from bounds.until(scan, (quote,), pass_on)
    else:
        yield from _unescape(scan, quote, bounds, pass_on)
    if (yield from scan.take(quote)) or not scan.is_cut:
        sink('"')


def read_first_string(scan: Scanner, sink: Sink) -> Reading[None]:
    """Pass on the text of the first value in a JSON object."""
    yield from scan.text_until((":",))
    yield from scan.text_until(('"',))
    yield from scan.read(1)
    yield from _unescape(scan, '"', CallBounds(), sink)
    yield from scan.text_until(())


def _unescape(scan: Scanner, quote: str, bounds: CallBounds, sink: Sink) -> Reading[None]:
    while (yield from bounds.until(scan, (quote, "\\"), sink)) == "\\":
        letter = (yield from scan.read(2))[1:]
        if not (count := _HEX_DIGITS.get(letter)):
            sink(_ESCAPES.get(letter, f"\\{letter}"))
            continue
        digits = yield from scan.peek(count)
        if not re.fullmatch("(00[01])?[0-9a-fA-F]{1,5}", digits) or int(digits, 16) > 0x10FFFF:
            sink(f"\\{letter}")
            continue
        units = chr(int((yield from scan.read(count)), 16))
        is_half = "\ud800" <= units <= "\udbff"
        if is_half and re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", (yield from scan.peek(6))):
            units += chr(int((yield from scan.read(6))[2:], 16))
        sink(units.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}")

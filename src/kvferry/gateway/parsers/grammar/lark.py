"""Writing a grammar in llguidance's Lark, for text in which some markers are tokens."""

import json
import re
from collections.abc import Iterable, Mapping

from kvferry.gateway.parsers.formats import any_of
from kvferry.gateway.parsers.schema import Schema

ANY_TEXT = r"/(?s:.*)/"

# Where space is free, a model that would rather stop can write nothing else until `max_tokens`.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 16 << 20


class UnenforceableError(Exception):
    """No grammar can be written for a schema. The message says why."""


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._token = re.compile(f"({any_of(tokens)})")
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._count = self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise UnenforceableError("its grammar is too large")
        return name

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (key := f"{prefix}: {body}") not in self._names:
            self._names[key] = self.define(self.new_name(prefix), body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        """The lexer takes it as one piece, and never goes back to end a piece sooner."""
        return self.rule(body, "TERMINAL")

    def json(self, schema: Schema) -> str:
        whole = schema | {"x-guidance": _ON_ONE_LINE}
        return self.rule(f"%json {json.dumps(whole, ensure_ascii=False)}")

    def literal(self, markup: str) -> str:
        """Fixed markup, in which markers are written as their tokens."""
        parts = self._token.split(markup)
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part)
            for part in parts
            if part
        )

    def around(self, before: str, text: str, after: str) -> str:
        """A client's `text` between markup. It is only text, whatever it spells."""
        *first, lead = self._token.split(before)
        trail, *last = self._token.split(after)
        middle = quoted(lead + text + trail) if lead + text + trail else ""
        return f"{self.literal(''.join(first))} {middle} {self.literal(''.join(last))}"

    def text_without(self, markers: Iterable[str], *conditions: str) -> str:
        """The body of a terminal. It is for text that a parser reads up to one of `markers`."""
        barred = {spelling for marker in markers if (spelling := self._spelling(marker))}
        exclusions = [f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})" for text in sorted(barred)]
        return f"({' & '.join([ANY_TEXT, *conditions, *exclusions])})"

    def text_then(self, text: str, markup: str) -> str:
        """The terminal takes in the markup's first characters, or else `text` would take them."""
        lead, *rest = self._token.split(markup)
        terminal = self.terminal(f"{text} {quoted(lead)}" if lead else text)
        return f"{terminal} {self.literal(''.join(rest))}"

    def _spelling(self, marker: str) -> str | None:
        """What a text must avoid. llguidance itself keeps out tokens in angle brackets."""
        tokens: list[str] = self._token.findall(marker)
        if any(token.startswith("<") and token.endswith(">") for token in tokens):
            return None
        return tokens[0] if tokens else marker


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"

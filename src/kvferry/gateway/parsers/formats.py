"""The types that describe a family's markup. Parsers, grammars and prompts all read them.

A line break in any of these texts is written as it stands, but is read as any amount of space.
Space is also skipped between two tags.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from kvferry.gateway.parsers.schema.types import json_type

_PLACEHOLDER = re.compile("<(?:NAME|ID|ARGUMENTS|KEY|TYPE|VALUE)>")


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags. A string is written raw, and any other value as JSON."""

    argument: str
    """With `<KEY>` and `<VALUE>` in their places, and perhaps `<TYPE>` between them."""
    type_words: Mapping[str, str] = field(default_factory=dict)
    """What `<TYPE>` is for each JSON type. Without it, only the schema can tell 7 from "7"."""

    @cached_property
    def parts(self) -> list[str]:
        return _PLACEHOLDER.split(self.argument)

    @property
    def early_openers(self) -> tuple[str, ...]:
        """Where tags have lines of their own, models may start the next without ending a value."""
        opener, *_, closer = self.parts
        return (f"\n{opener}",) if closer.startswith("\n") else ()

    def around_value(self, key: str, type: str) -> tuple[str, str]:
        before, _, after = self.argument.partition("<VALUE>")
        return before.replace("<TYPE>", self.type_words.get(type, "")).replace("<KEY>", key), after

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            as_text(value).join(self.around_value(key, json_type(value)))
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class LiteralArguments:
    """An object in a notation that is nearly JSON."""

    brackets: str
    assign: str
    comma: str
    raw_quote: str | None = None
    """The quote for strings without escapes. With one, keys are bare at every depth, and sorted."""

    @property
    def parts(self) -> list[str]:
        return [self.raw_quote or ""]

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (key + self.assign + self.write_value(value) for key, value in arguments.items())
        return self.comma.join(pairs).join(self.brackets)

    def write_value(self, value: Any) -> str:
        if self.raw_quote and isinstance(value, str):
            return self.raw_quote + value + self.raw_quote
        if self.raw_quote and isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        if self.raw_quote and isinstance(value, dict):
            return self.write(value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class CallFormat:
    call: str
    """With `<NAME>` and `<ARGUMENTS>` in their places, and perhaps `<ID>` between them."""
    _: KW_ONLY
    openers: tuple[str, ...]
    """In an answer's text, each of these may be the start of calls."""
    closer: str = ""
    """This marker ends a call, whatever is still open in it."""
    before: str = ""
    between: str = ""
    after: str = ""
    arguments: TaggedArguments | LiteralArguments | None = None
    """The notation of the arguments. None means JSON."""
    also: tuple["CallFormat", ...] = ()
    """Other ways in which the family's models write calls."""
    may_skip_opener: bool = False
    """An answer may start with a call to one of the tools, with no opener."""
    opener_is_text: bool = False
    """The opener is no control token, so it counts only before the name of one of the tools."""
    silent: tuple[str, ...] = ()
    """Markers that are left out of the text."""
    ids: Literal["mistral", "kimi"] | None = None
    """The form of the ids that its models expect in a history."""
    first_index: int = 0
    sign: str = ""
    """What a chat template must also hold, where another family writes calls alike."""

    @property
    def head(self) -> str:
        return self.call.partition("<NAME>")[0]

    @property
    def neck(self) -> str:
        return self.call.partition("<NAME>")[2].partition("<ARGUMENTS>")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("<ARGUMENTS>")[2]

    @property
    def is_json_object(self) -> bool:
        """Whether the name and the arguments are the fields of one JSON object."""
        return self.head.endswith('{"name": "')

    @property
    def variants(self) -> tuple["CallFormat", ...]:
        return self, *self.also

    @cached_property
    def all_openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(opener for one in self.variants for opener in one.openers))

    @property
    def markup(self) -> list[str]:
        """All of its fixed text."""
        own = [*_PLACEHOLDER.split(self.call), self.before, self.between, self.after, *self.silent]
        arguments = self.arguments.parts if self.arguments else []
        return [*own, *self.openers, *arguments, *(t for one in self.also for t in one.markup)]

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Each call is a name and its arguments."""
        written = (
            self.write_start(name, arguments, str(index)) + self.tail
            for index, (name, arguments) in enumerate(calls, self.first_index)
        )
        return self.before + self.between.join(written) + self.after

    def write_start(self, name: str, arguments: Any, id: str) -> str:
        """One call, up to the end of its arguments."""
        is_object = isinstance(arguments, dict)
        text = self.arguments.write(arguments) if self.arguments and is_object else arguments
        return self.head + name + self.neck.replace("<ID>", id) + as_text(text)


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    _: KW_ONLY
    may_skip_opener: bool = False
    may_recur: bool = False
    """Reasoning may also start after text or a call."""
    answer_opener: str = ""
    answer_closer: str = ""
    turn_closer: str = ""

    @property
    def silent(self) -> tuple[str, ...]:
        stray = self.closer if self.may_recur else ""
        return tuple(
            filter(None, (self.answer_opener, self.answer_closer, self.turn_closer, stray))
        )

    @property
    def markup(self) -> list[str]:
        return [self.opener, self.closer, *self.silent]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def words(markup: str) -> list[str]:
    return [word for line in re.split("\n|(?<=>)(?=<)", markup) if (word := line.strip())]

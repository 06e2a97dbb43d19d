"""Named values as a user typed them, on a command line, in the environment or in a file."""

import difflib
import re
import shlex
from collections.abc import Iterable
from configparser import ConfigParser
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.inspect import BoolType, FloatType, IntType, LiteralType, Type, UnionType, type_info

from kvferry.protocol.errors import UsageError


@dataclass(frozen=True)
class Value:
    text: str
    where: str
    """The flag, the variable, or the file and line, for an error message."""
    is_list: bool = False
    """Whether it was given as a list. A list's text is its items, quoted as for a shell."""

    def parse(self, type_: Any) -> Any:
        if get_origin(type_) is tuple:
            item, _ = get_args(type_)
            return tuple(Value(text, self.where).parse(item) for text in self._items(item))
        if self.is_list:
            raise UsageError(f"{self.where} takes a single value.")
        try:
            return msgspec.convert(self._normalized(kind_of(type_)), type_, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{self.where} {self._problem(type_, str(error))}.") from None

    def _normalized(self, kind: Type) -> object:
        """msgspec reads only JSON's spellings, and users also write yes, OFF, .5 and 1_000."""
        word = self.text.strip().lower()
        if isinstance(kind, BoolType):
            return ConfigParser.BOOLEAN_STATES.get(word)
        if isinstance(kind, IntType | FloatType):
            with suppress(ValueError):
                return float(word)
        return word if isinstance(kind, LiteralType) else self.text

    def _problem(self, type_: Any, error: str) -> str:
        if type_ is bool:
            return f"must be true or false, not {self.text!r}"
        if get_origin(type_) is Literal:
            return f"must be one of {', '.join(get_args(type_))}; not {self.text!r}"
        if "regex" in error:
            error = "See --help"
        elif not self.text:
            error = "It is empty"
        elif error.endswith("got `str`"):
            error = "Expected a number"
        return f"can't be {self.text!r}. " + re.sub(r", got `\w+`| \| null|`", "", error)

    def _items(self, type_: Any) -> list[str]:
        """Split a list. Only plain `str` items split at spaces, as an API key may hold one."""
        if type_ is not str and not self.is_list:
            return [self.text]
        try:
            return shlex.split(self.text)
        except ValueError as error:
            raise UsageError(f"{self.where} can't be split into words: {error}.") from None


def kind_of(type_: Any) -> Type:
    """msgspec's description of a type, with its bounds and without its `| None`."""
    kind = type_info(type_)
    return kind.types[0] if isinstance(kind, UnionType) else kind


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)

"""Named values as a user typed them, on a command line, in the environment or in a file."""

import difflib
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgspec

from kvferry.protocol.errors import UsageError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


@dataclass(frozen=True)
class Value:
    text: str
    where: str
    """How an error message points at it."""
    is_list: bool = False
    """Whether a file gave it as one. A list's text is its items, quoted as for a shell."""

    def parse(self, type_: Any) -> Any:
        if get_origin(type_) is tuple:
            item, _ = get_args(type_)
            return tuple(Value(text, self.where).parse(item) for text in self._items(item))
        if self.is_list:
            raise UsageError(f"{self.where} takes a single value.")
        if type_ is bool:
            if (truth := _BOOLEANS.get(self.text.strip().lower())) is None:
                raise UsageError(f"{self.where} must be true or false, not {self.text!r}.")
            return truth
        if get_origin(type_) is Literal:
            if (choice := self.text.strip().lower()) not in get_args(type_):
                choices = ", ".join(get_args(type_))
                raise UsageError(f"{self.where} must be one of {choices}; not {self.text!r}.")
            return choice
        try:
            return msgspec.convert(self.text, type_, strict=False)
        except msgspec.ValidationError as error:
            if "regex" in str(error):
                raise UsageError(f"{self.where} can't be {self.text!r}. See --help.") from None
        try:
            # Python reads more spellings of a number than JSON does: .5, +3, 1_000.
            return msgspec.convert(float(self.text), type_, strict=False)
        except msgspec.ValidationError as error:
            problem = re.sub(r", got `\w+`| \| null|`", "", str(error))
        except ValueError:
            problem = "Expected a number" if self.text else "It is empty"
        raise UsageError(f"{self.where} can't be {self.text!r}. {problem}.")

    def _items(self, type_: Any) -> list[str]:
        """Only a plain `str` is a word. Any other value, such as a key, may hold a space."""
        if type_ is not str and not self.is_list:
            return [self.text]
        try:
            return shlex.split(self.text)
        except ValueError as error:
            raise UsageError(f"{self.where} can't be split into words: {error}.") from None


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)

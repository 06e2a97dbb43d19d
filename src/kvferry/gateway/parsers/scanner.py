"""Reading a text that is still being written.

A reader is a generator, which yields when it can't go on without more text. So it is written as if
it had the whole text, and what it finds can't depend on how that was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from kvferry.gateway.parsers.formats import any_of, words

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

TOKEN = "\ud800"
"""This precedes a marker that came as its own token. No decoded text has a lone surrogate."""

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self, tokens: frozenset[str] = frozenset()) -> None:
        """Markers among `tokens` count only after `TOKEN`, and not where they are spelt out."""
        self.tokens = tokens
        self.is_over = False
        self.is_cut = False
        """Whether the text was ended by something other than its writer."""
        self._text = ""
        self._at = 0
        self._offset = 0
        """Where `_text` begins in the whole text."""
        self._attempts = 0
        self._passed: list[str] = []
        """What came before `_text`, while an attempt may go back to it."""

    @property
    def position(self) -> int:
        return self._offset + self._at

    def start(self, reader: Reading[None]) -> None:
        self._reader = reader
        next(reader, None)

    def add(self, text: str) -> None:
        if self._attempts:
            self._passed.append(self._text[: self._at])
        self._text, self._offset, self._at = self._text[self._at :], self.position, 0
        self._text += text if self.tokens else text.replace(TOKEN, "")
        next(self._reader, None)

    def close(self, *, is_cut: bool) -> None:
        self.is_over, self.is_cut = True, is_cut
        next(self._reader, None)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the first of `markers`, and return that marker, unread."""
        search = _search_for(markers, self.tokens)
        while True:
            found = (search.whole if self.is_over else search.begun).search(self._text, self._at)
            start, self._at = self._at, found.start() if found else len(self._text)
            if start < self._at:
                sink(self._text[start : self._at])
            if found and not found.lastindex:
                return search.markers[found[0]]
            if self.is_over:
                return None
            yield

    def text_until(self, markers: tuple[str, ...]) -> Reading[str]:
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts).replace(TOKEN, "")

    def take(self, *markers: str) -> Reading[str | None]:
        """Read the longest of `markers` that comes next."""
        search = _search_for(markers, self.tokens)
        while not self.is_over and (
            self._at == len(self._text)
            or ((found := search.begun.match(self._text, self._at)) and found.lastindex)
        ):
            yield
        if not (found := search.whole.match(self._text, self._at)):
            return None
        self._at = found.end()
        return search.markers[found[0]]

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            parts.append(found[0])
            self._at = found.end()
            if self.is_over or self._at < len(self._text):
                return "".join(parts)
            yield

    def space(self) -> Reading[str]:
        return self.run_of(_SPACE)

    def peek(self, count: int) -> Reading[str]:
        """The result is shorter than `count` only at the end of the text."""
        while not self.is_over and len(self._text) - self._at < count:
            yield
        return self._text[self._at : self._at + count]

    def read(self, count: int) -> Reading[str]:
        text = yield from self.peek(count)
        self._at += len(text)
        return text

    def attempt(self, reader: Reading[T], *, only_looks: bool = False) -> Reading[T]:
        """Go back to where `reader` began, unless it finds something."""
        passed, offset, at = len(self._passed), self._offset, self._at
        self._attempts += 1
        result = yield from reader
        self._attempts -= 1
        if only_looks or not result:
            self._text = "".join([*self._passed[passed:], self._text])
            self._offset, self._at = offset, at
            del self._passed[passed:]
        elif not self._attempts:
            self._passed.clear()
        return result

    def expect(self, markup: str) -> Reading[bool]:
        """Read all of `markup` or none, with any space before each of its lines."""

        def read_words() -> Reading[bool]:
            for word in words(markup):
                yield from self.space()
                if not (yield from self.take(word)):
                    return False
            return True

        return self.attempt(read_words())

    def sees(self, markers: tuple[str, ...], *, or_end: bool = False) -> Reading[bool]:
        """Whether one of `markers` is next, after any space. It reads nothing."""

        def look() -> Reading[bool]:
            yield from self.space()
            return bool((yield from self.take(*markers))) or (
                or_end and not (yield from self.peek(1))
            )

        return self.attempt(look(), only_looks=True)


class _Search:
    def __init__(self, markers: tuple[str, ...], tokens: frozenset[str]) -> None:
        self.markers = {_as_tokens(marker, tokens): marker for marker in markers if marker}
        whole = any_of(self.markers)
        starts = {marker[:end] for marker in self.markers for end in range(1, len(marker))}
        self.whole = re.compile(whole)
        self.begun = re.compile(rf"({any_of(starts)})\Z|{whole}")
        """Its group is set if the text ends in what may yet become a marker."""


_search_for = lru_cache(maxsize=1024)(_Search)


def _as_tokens(marker: str, tokens: frozenset[str]) -> str:
    return re.sub(any_of(tokens), lambda found: TOKEN + found[0], marker)

"""Keeping a client's text from becoming control tokens.

Once a chat is rendered, nothing shows who wrote what. So a *break* goes into the client's strings
first, wherever they spell a control token or could complete one. After rendering, the text is cut
at each break that falls inside such a spelling, and the pieces are tokenized one by one.

transformers' own `sanitize_control_tokens` leaves out the keys of objects, misses a token that is
put together from two strings, and has no exception for an assistant's own reasoning.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate, groupby, islice, pairwise
from typing import Any

MOST_SPELLINGS = 1 << 16

_SLICE_CHARACTERS = 1 << 16
"""A search holds the GIL, so a long text is searched in slices."""
_LEAD = re.compile(r"[\W_]*")
_BRACKETED = re.compile(r"\W+(.+?)\W+")


class ControlTokens:
    def __init__(self, spellings: Collection[str]) -> None:
        self.spellings = frozenset(text for text in spellings if len(text) > 1)
        self._pattern = re.compile(trie_pattern(sorted(self.spellings)) or "(?!)")
        self._longest = max(map(len, self.spellings), default=1)
        self._starts = {text[:end] for text in self.spellings for end in range(1, len(text))}
        self._ends = {text[start:] for text in self.spellings for start in range(1, len(text))}
        self._firsts = {text[0] for text in self.spellings}
        self._lasts = {text[-1] for text in self.spellings}
        # Templates put brackets around some strings, such as the keywords of a schema.
        self._insides = {text[1:-1] for text in self.spellings}
        self._insides |= {text[2:-1] for text in self.spellings if text.startswith("</")}
        self._insides |= {m[1] for text in self.spellings if (m := _BRACKETED.fullmatch(text))}

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each spelling, overlapping ones too."""
        for first in range(0, len(text), _SLICE_CHARACTERS):
            at, last = first, first + _SLICE_CHARACTERS
            while found := self._pattern.search(text, at, last + self._longest):
                if found.start() >= last:
                    break
                yield found.span()
                at = found.start() + 1

    def is_harmless(self, text: str) -> bool:
        """A quick test, which most strings pass, that `text` holds no part of a spelling."""
        trimmed, longest = text.strip(), self._longest
        return (
            len(text) <= _SLICE_CHARACTERS
            and self._firsts.isdisjoint(trimmed[-longest:])
            and self._lasts.isdisjoint(trimmed[:longest])
            and trimmed not in self._insides
            and not self._pattern.search(text)
        )

    def may_begin_one(self, text: str) -> bool:
        tail = text[-self._longest :]
        return not self._firsts.isdisjoint(tail) and any(
            tail[start:] in self._starts for start in range(len(tail))
        )

    def may_end_one(self, text: str) -> bool:
        head = text[: self._longest]
        return text in self._insides or (
            not self._lasts.isdisjoint(head)
            and any(head[: end + 1] in self._ends for end in range(len(head)))
        )


class Escaper:
    """Puts breaks into the strings of one chat, and splits its rendered prompt at them."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._break = ""
        self.spellings = 0
        """How many control tokens were spelt. Past `MOST_SPELLINGS`, `escape` overflows."""

    @property
    def has_breaks(self) -> bool:
        return bool(self._break)

    def escape(self, value: Any) -> Any:
        """Escape every string and key in a JSON value."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape_text(key): self.escape(item) for key, item in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._break, "") if self._break else text

    def split(self, rendered: str) -> list[str]:
        """Pieces without breaks, none of which holds a control token of the client's making."""
        if not self._break:
            return [rendered]
        pieces = rendered.split(self._break)
        text, breaks = "".join(pieces), list(accumulate(map(len, pieces)))
        spans = self._control.find(text)
        cuts = {at for start, end in spans if (at := breaks[bisect_right(breaks, start)]) < end}
        return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]

    def _escape_text(self, text: str) -> str:
        control = self._control
        if control.is_harmless(text):
            return text
        spans = islice(control.find(text), MOST_SPELLINGS + 1)
        cuts = [_inside(text, start, end) for start, end in spans]
        self.spellings += len(cuts)
        if self.spellings > MOST_SPELLINGS:
            raise OverflowError
        # A template may trim a string before it joins it to another.
        if control.may_end_one(trimmed := text.strip()) and trimmed:
            cuts.append(len(text) - len(text.lstrip()))
        if control.may_begin_one(trimmed):
            cuts.append(len(text.rstrip()))
        if not cuts:
            return text
        # Digits pass through any filter unchanged, and no client can guess these.
        self._break = self._break or f"9{secrets.randbelow(10**30):030}"
        return self._break.join(text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)]))


def _inside(text: str, start: int, end: int) -> int:
    """Where to break a spelling: after its opening punctuation, as a tokenizer likely would."""
    lead = _LEAD.match(text, start, end)
    return lead.end() if lead and start < lead.end() < end else start + 1


def trie_pattern(texts: list[str]) -> str:
    """A pattern for the shortest of these sorted texts. A model may have thousands."""
    if "" in texts:
        return ""
    branches = [
        re.escape(first) + trie_pattern([text[1:] for text in group])
        for first, group in groupby(texts, lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)

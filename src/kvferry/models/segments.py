"""Cutting a prompt where tokenizing can restart without changing any token.

A Hugging Face tokenizer first finds its added tokens in the raw text, and then tokenizes what lies
between them, stretch by stretch. So nothing before such a token affects what follows it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tokenizers import AddedToken

from kvferry.models.control_tokens import trie_pattern

LEAST_CHARACTERS = 1 << 10
"""A shorter segment would cost more to look up, and to start tokenizing, than it saves."""


class Segment(NamedTuple):
    """A part of a prompt. Its tokens depend on these fields and on nothing else."""

    text: str
    is_mid_text: bool
    """Whether it begins a piece other than the first, and so must get no leading space."""
    overlaps_next: bool
    """Whether it ends with the token that begins the next, which may strip the space before it."""


class Segmenter:
    def __init__(self, added: Collection[AddedToken]) -> None:
        self._pattern = re.compile(trie_pattern(sorted(_always_found(added))) or "(?!)")

    def split(self, pieces: Sequence[str], least_characters: int) -> Iterator[Segment]:
        """A cut depends only on the text up to it, so a prompt that grows keeps its segments."""
        for index, piece in enumerate(pieces):
            start = 0
            while found := self._pattern.search(piece, start + least_characters):
                yield Segment(piece[start : found.end()], index > 0 and not start, True)
                start = found.start()
            yield Segment(piece[start:], index > 0 and not start, False)


def _always_found(added: Collection[AddedToken]) -> Iterator[str]:
    """The special tokens that the tokenizer finds wherever they are spelt, whatever is around."""
    raw = [token for token in added if not token.normalized]
    everything = "\0".join(token.content for token in raw)
    ends = {token.content[start:] for token in raw for start in range(1, len(token.content))}
    for token in raw:
        text = token.content
        if (
            token.special
            and not token.single_word
            and text == text.strip()  # A neighbour may strip space.
            and everything.count(text) == 1  # A longer token would win,
            and ends.isdisjoint(text[:end] for end in range(1, len(text)))  # as would an earlier.
        ):
            yield text

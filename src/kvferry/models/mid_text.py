"""Tokenizing text that continues other text."""

import re
from collections.abc import Callable, Iterator

_ANCHORS = ("\n", "0", "a")
_MOST_CHARACTERS_AT_ONCE = 1 << 19
"""Tokenizing takes up to 300 bytes for each character."""
_BETWEEN_WORDS = re.compile(r"(?<=[a-z]) [a-z]|(?<=\n)[^\W\d_]")


def encode_mid_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Many tokenizers put a space before whatever they encode, so it goes behind an anchor."""
    for anchor in _ANCHORS if text else ():
        lead, whole = encode(anchor), encode(anchor + text)
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return encode(text)


def cut_between_words(text: str) -> Iterator[str]:
    """Cut a long text between words, as tokenizers do. A text without words is cut anywhere."""
    start = 0
    while len(text) - start > _MOST_CHARACTERS_AT_ONCE:
        limit = start + _MOST_CHARACTERS_AT_ONCE
        found = _BETWEEN_WORDS.search(text, (start + limit) // 2, limit)
        end = found.start() if found else limit
        yield text[start:end]
        start = end
    yield text[start:]

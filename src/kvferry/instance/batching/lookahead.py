"""Guessing the next tokens from what followed the same few tokens earlier in the sequence."""

import sys

_NGRAM_SIZES = (4, 3, 2)


class NgramProposer:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which goes on growing."""
        self._tokens = tokens
        self._text = ""  # a character for each token, because `str.rfind` is fast

    def guess(self, count: int) -> list[int]:
        tokens = self._tokens
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        for size in _NGRAM_SIZES:
            if (found := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                # If that runs into the end, the text is in a loop, which may well go on.
                sequel = tokens[found + size : found + size + count]
                return (sequel * count)[:count]
        return []

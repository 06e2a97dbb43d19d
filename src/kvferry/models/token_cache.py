"""The tokens of recent prompts, so that a turn of a long chat tokenizes only what is new in it."""

import threading
from array import array
from collections.abc import Callable, Sequence

import msgspec
from blake3 import blake3
from cachetools import LRUCache

from kvferry.models.segments import LEAST_CHARACTERS, Segment
from kvferry.models.tokenizer import Tokenizer

_ENTRY_BYTES = 400
"""What an entry takes besides its tokens."""


class TokenCache:
    """Belongs to one tokenizer. Any thread may use it.

    A control token that a client typed is cut in two by the prompt's pieces, and no segment spans
    two pieces. So it never shares an entry with the template's own, although they read the same.
    """

    def __init__(
        self, tokenizer: Tokenizer, max_bytes: int, least_characters: int = LEAST_CHARACTERS
    ) -> None:
        self._tokenizer = tokenizer
        self._least_characters = least_characters
        self._entries: LRUCache[bytes, array[int]] = LRUCache(max_bytes, _size)
        self._lock = threading.Lock()

    def encode(
        self,
        pieces: list[str],
        salt: str | None,
        *,
        special_tokens: bool,
        before_tokenizing: Callable[[str, int], None],
    ) -> Sequence[int]:
        """The same tokens as `Tokenizer.encode_pieces`. Prompts share entries only within a salt.

        `before_tokenizing` gets each unseen text and how many tokens precede it, and may raise.
        """
        tokenizer = self._tokenizer
        segments = list(tokenizer.segmenter.split(pieces, self._least_characters))
        if len(segments) == len(pieces):
            before_tokenizing("".join(pieces), 0)
            return array("I", tokenizer.encode_pieces(pieces, special_tokens=special_tokens))
        before, after = tokenizer.tokens_around(special_tokens=special_tokens)
        tokens = array("I", before)
        salted = blake3(msgspec.json.encode(salt))
        for segment in segments:
            key = _key(salted, segment)
            with self._lock:
                known = self._entries.get(key)
            if known is None:
                before_tokenizing(segment.text, len(tokens))
                known = array("I", tokenizer.encode_segment(segment))
                self._remember(key, known)
            tokens += known
        tokens.extend(after)
        return tokens

    def _remember(self, key: bytes, tokens: "array[int]") -> None:
        if _size(tokens) <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = tokens


def _key(salted: blake3, segment: Segment) -> bytes:
    return salted.copy().update(msgspec.msgpack.encode(segment)).digest()


def _size(tokens: "array[int]") -> int:
    return _ENTRY_BYTES + tokens.itemsize * len(tokens)

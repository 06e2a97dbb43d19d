"""Converts between tokens and text, for servers that take or give only text."""

import re
from itertools import groupby
from pathlib import Path

# Not our own `Tokenizer`, for which each instance would have to import transformers.
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kvferry.models.mid_text import encode_mid_text

_BREAK = "\N{ZERO WIDTH SPACE}"


class TextCodec:
    def __init__(self, file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(file))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # In an answer, they are only text.
        self._opening = self._tokenizer.encode("").ids[:1]
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(id for id, token in added.items() if token.special)
        self.markers = {id: t.content for id, t in added.items() if len(t.content.strip()) > 1}
        self._ids = {text: id for id, text in self.markers.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def prompt(self, tokens: list[int], prompt_tokens: int = 0) -> str:
        """Leaves out a first token that the server's tokenizer will add again.

        That tokenizer would also make a control token of a marker that a client typed. So in the
        first `prompt_tokens`, a marker that isn't a token gets an invisible character inside it.
        """
        skipped = len(self._opening) if tokens[:1] == self._opening else 0
        prompt, whole = tokens[skipped:prompt_tokens], self.text(tokens[skipped:])
        text = whole if prompt_tokens == len(tokens) else self.text(prompt)
        if len(self._marker.findall(text)) <= sum(token in self.markers for token in prompt):
            return whole
        stream, parts, length = DecodeStream(skip_special_tokens=False), [], 0
        for is_marker, run in groupby(prompt, self.markers.__contains__):
            part = "".join(stream.step(self._tokenizer, token) or "" for token in run)
            length += len(part)
            while not is_marker and self._marker.search(part):  # Spellings may overlap.
                part = self._marker.sub(lambda found: found[0][0] + _BREAK + found[0][1:], part)
            parts.append(part)
        return "".join(parts) + whole[length:]

    def embedding_input(self, tokens: list[int]) -> str:
        """Leaves out the tokens at both ends that the server's tokenizer will add again."""
        sample = self._tokenizer.encode("a")
        is_added = sample.special_tokens_mask
        opening = sample.ids[: is_added.index(0)]
        closing = sample.ids[len(sample) - is_added[::-1].index(0) :]
        if tokens[: len(opening)] == opening:
            tokens = tokens[len(opening) :]
        if closing and tokens[-len(closing) :] == closing:
            tokens = tokens[: -len(closing)]
        return self.text(tokens)

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def text_of(self, token: int) -> str:
        """The token's text in the middle of an answer, where no leading space is dropped."""
        anchor = self.tokens("a")
        return self.text([*anchor, token])[len(self.text(anchor)) :]

    def markup(self, text: str) -> list[int]:
        """Like `continuation`, but a marker in `text` becomes its own token."""
        return [
            token
            for part in self._marker.split(text)
            for token in ([self._ids[part]] if part in self._ids else self.continuation(part))
        ]

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def continuation(self, text: str) -> list[int]:
        """Tokens that spell `text` in the middle of an answer."""
        return encode_mid_text(self.tokens, text)

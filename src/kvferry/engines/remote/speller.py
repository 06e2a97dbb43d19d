"""Between tokens and text, for servers that take or give only text."""

from pathlib import Path

# Not our own `Tokenizer`, for which each instance would have to import transformers and torch.
from tokenizers import Tokenizer

from kvferry.tokenizer.mid_text import encode_mid_text


class Speller:
    def __init__(self, file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(file))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # In an answer, they are only text.
        self._opening = self._tokenizer.encode("").ids[:1]

    def prompt(self, tokens: list[int]) -> str:
        """Leaves out a first token that the server's tokenizer will add again."""
        skipped = len(self._opening) if tokens[:1] == self._opening else 0
        return str(self._tokenizer.decode(tokens[skipped:], skip_special_tokens=False))

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def continuation(self, text: str) -> list[int]:
        """Tokens that spell `text` in the middle of an answer."""
        return encode_mid_text(self.tokens, text)

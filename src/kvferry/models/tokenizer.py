"""The model's tokenizer and chat template."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import normalizers
from tokenizers.decoders import Decoder

from kvferry.config.files import read_text, user_path
from kvferry.models.control_tokens import ControlTokens
from kvferry.models.mid_text import encode_mid_text
from kvferry.models.model import Model, Vocabulary, find_model
from kvferry.models.segments import Segment, Segmenter
from kvferry.models.settings import ModelSettings
from kvferry.models.without_torch import transformers_without_torch
from kvferry.protocol.errors import UsageError, blaming_input

# A byte-level vocabulary writes printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}
_TEMPLATE_ERRORS = (
    *(jinja2.TemplateError, ArithmeticError, AttributeError, LookupError),
    *(RecursionError, TypeError, ValueError),
)
_CONTROL_SHAPE = re.compile(r"<.+>|\[.+\]|([|\N{FULLWIDTH VERTICAL LINE}]).+\1|/[a-z]+")
_HTML_TAG = re.compile(
    "</?(a|b|blockquote|body|caption|code|div|em|h[1-6]|html|i|img|li|ol|p|span|strong|su[bp]|table"
    "|tbody|td|tfoot|th|thead|tr|u|ul|s)>"
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class _Spellings(dict[int, str]):
    def __init__(self, spell: Callable[[int], str]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> str:
        return self.setdefault(token, self._spell(token))


class ChatTemplateError(Exception):
    """The template is missing, or refuses these messages."""


class Tokenizer:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        trusted = settings.trust_remote_code
        source = find_model(settings.tokenizer, with_code=trusted) if settings.tokenizer else model
        # The model's own code may need torch, and the parts of transformers that use it.
        has_code = trusted and _names_code(source)
        with nullcontext() if has_code else transformers_without_torch():
            from transformers import AutoTokenizer, TokenizersBackend

            with blaming_input(f"Can't load a tokenizer from {source.name}."):
                self._tokenizer: Any = AutoTokenizer.from_pretrained(
                    source.folder, trust_remote_code=trusted
                )
        # This also sets the Rust tokenizer up as its wrapper wants it: to neither cut nor pad.
        if not (anchor := self._tokenizer.encode("a", add_special_tokens=False)):
            raise UsageError(f"{source.name} has no tokenizer files. Name some with --tokenizer.")
        eos = self._tokenizer.eos_token_id
        self.vocabulary = Vocabulary(len(self._tokenizer), source.folder, eos, source)
        added = self._tokenizer.added_tokens_decoder
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.eos_token_ids = frozenset({eos} - {None})
        self._added = {token.content: id for id, token in added.items()}
        self.token_bytes = cache(self._token_bytes)
        # The Rust tokenizer is several times faster without its Python wrapper.
        self._backend = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        self._is_plain = isinstance(self._tokenizer, TokenizersBackend) and all(
            getattr(type(self._tokenizer), name) is getattr(TokenizersBackend, name)
            for name in ("encode", "_encode_plus")
        )
        can_restart = self._is_plain and not self._backend.encode_special_tokens
        restarts = self._backend.get_added_tokens_decoder().values() if can_restart else ()
        self.segmenter = Segmenter(restarts)
        self.spellings = _Spellings(self._spelling)
        """What a token adds to any whole text. Empty if that depends on its neighbours."""
        decoder = getattr(self._backend, "decoder", None)
        self._anchor, self._anchor_text = anchor, self.decode(anchor)
        self._is_piecewise = bool(self._anchor_text) and _is_piecewise(decoder)
        self.settings = settings
        """The settings, with the chat template's text in place of its file's name."""
        if settings.chat_template:
            self._use_template(settings.chat_template)
            self.settings = replace(settings, chat_template=self._tokenizer.chat_template)

    def use_lower_case(self) -> None:
        """Unlike `str.lower`, this leaves the spellings of special tokens as they are."""
        if not self._is_plain:
            raise UsageError("The model sets do_lower_case, which its tokenizer can't follow.")
        own = [self._backend.normalizer] if self._backend.normalizer else []
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        if self._is_plain:  # Only a batch lets go of the GIL.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=special_tokens)
            return list(encoding.ids)
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def encode_pieces(self, pieces: list[str], *, special_tokens: bool) -> list[int]:
        """Encode the pieces as one text, in which no token spans two of them."""
        first, *others = pieces
        tokens = self.encode(first, special_tokens=special_tokens and not others)
        if not others:
            return tokens
        for piece in others:
            tokens += self.encode_segment(Segment(piece, is_mid_text=True, overlaps_next=False))
        before, after = self.tokens_around(special_tokens=special_tokens)
        return [*before, *tokens, *after]

    def encode_segment(self, segment: Segment) -> list[int]:
        encode, text = partial(self.encode, special_tokens=False), segment.text
        tokens = encode_mid_text(encode, text) if segment.is_mid_text else encode(text)
        return tokens[:-1] if segment.overlaps_next else tokens

    def tokens_around(self, *, special_tokens: bool) -> tuple[list[int], list[int]]:
        """What `encode` puts before any text, and after it."""
        around = self.encode("a", special_tokens=special_tokens)
        start = around.index(self._anchor[0])
        return around[:start], around[start + len(self._anchor) :]

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens))

    def decode_with_special(self, tokens: list[int]) -> str:
        if self._is_plain:  # Only a batch lets go of the GIL.
            return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def token_names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary writes them."""
        return list(self._tokenizer.convert_ids_to_tokens(tokens))

    def added_tokens(self, markup: str) -> dict[str, int]:
        """The markers in `markup` that have a token of their own."""
        return {text: id for text, id in self._added.items() if text in markup and _is_marker(text)}

    def control_tokens(self, markup: str) -> ControlTokens:
        """Not all are flagged as special. Nor is every added token one: Gemma has HTML's tags."""
        special = (text for text, id in self._added.items() if id in self.special_ids)
        shaped = (t for t in self._added if _CONTROL_SHAPE.fullmatch(t) and not _HTML_TAG.match(t))
        return ControlTokens({*special, *shaped, *self.added_tokens(markup)})

    @property
    def response_template(self) -> dict[str, Any] | None:
        return getattr(self._tokenizer, "response_template", None)

    def response_parser(self, prefix: str, tools: list[Any]) -> Any:
        return self._tokenizer.get_response_parser(prefix=prefix, tools=tools)

    @property
    def template_for_tools(self) -> str:
        has_one = self._tokenizer.chat_template
        return str(self._tokenizer.get_chat_template(tools=[{}])) if has_one else ""

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any] | None = None,
        **options: Any,
    ) -> str:
        render, variables = self._tokenizer.apply_chat_template, variables or {}
        # Among those arguments is the template itself, which is no client's to choose.
        if variables and (taken := variables.keys() & inspect.signature(render).parameters):
            raise ChatTemplateError(f"chat_template_kwargs can't set {min(taken)}.")
        if not self._tokenizer.chat_template:
            raise ChatTemplateError(
                "This model has no chat template. Use /v1/completions, or serve it with "
                "--chat-template."
            )
        try:
            return str(render(messages, tokenize=False, **options, **variables))
        except _TEMPLATE_ERRORS as error:
            raise ChatTemplateError(f"The chat template refuses these messages: {error}") from error

    def _token_bytes(self, token: int) -> bytes:
        """What a token spells in the middle of a text, which may be only part of a character."""
        if token >= self.vocabulary.size:
            return b""
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if token in self.special_ids:
            return piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        text = self._mid_text(token)
        if "\N{REPLACEMENT CHARACTER}" in text and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _spelling(self, token: int) -> str:
        if not self._is_piecewise or token in self.special_ids:
            return ""
        text, is_byte = (
            self._mid_text(token),
            _BYTE_TOKEN.match(self._backend.id_to_token(token) or ""),
        )
        return "" if is_byte or "\N{REPLACEMENT CHARACTER}" in text else text

    def _mid_text(self, token: int) -> str:
        return self.decode([*self._anchor, token]).removeprefix(self._anchor_text)

    def _use_template(self, given: str) -> None:
        is_inline = "{{" in given or "{%" in given
        self._tokenizer.chat_template = given if is_inline else read_text(user_path(given))
        try:
            self.render_chat([{"role": "user", "content": "Hello"}])
        except ChatTemplateError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise UsageError(f"--chat-template, line {cause.lineno}: {cause.message}") from None


def _names_code(model: Model) -> bool:
    """Whether its config or its tokenizer's has an `auto_map`, by which transformers finds code."""
    configs = Path(model.folder).glob("*config*.json")
    return any(b'"auto_map"' in config.read_bytes() for config in configs)


def _is_marker(text: str) -> bool:
    """Some vocabularies have added tokens for words, punctuation and runs of space."""
    return len(text) > 2 and not (text[0].isalnum() or text[0].isspace() or len(set(text)) == 1)


def _is_piecewise(decoder: Any) -> bool:
    """Whether, past the start of a text, the decoder spells each whole token by itself."""
    if not isinstance(decoder, Decoder):
        return False
    whole = json.loads(decoder.__getstate__())
    return all(
        step["type"] in ("ByteLevel", "Metaspace", "ByteFallback", "Fuse")
        or (step["type"] == "Replace" and len(step["pattern"].get("String", "")) == 1)
        or (step["type"] == "Strip" and step["start"] <= 1 and not step["stop"])
        for step in whole.get("decoders", [whole])
    )

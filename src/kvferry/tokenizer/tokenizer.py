"""The model's tokenizer and chat template."""

from typing import Any

import jinja2

from kvferry.files.text import read_text, user_path
from kvferry.models.model import Model, Vocabulary, find_model
from kvferry.models.settings import ModelSettings
from kvferry.protocol.errors import UsageError, blaming_input


class ChatTemplateError(Exception):
    """The template is missing, or refuses these messages."""


class Tokenizer:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        from transformers import AutoTokenizer  # imports torch

        trusted = settings.trust_remote_code
        source = find_model(settings.tokenizer, with_code=trusted) if settings.tokenizer else model
        with blaming_input(f"Can't load a tokenizer from {source.name}."):
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                source.folder, trust_remote_code=trusted
            )
        if not self.encode("a", special_tokens=False):
            raise UsageError(f"{source.name} has no tokenizer files. Name some with --tokenizer.")
        self.vocabulary = Vocabulary(len(self._tokenizer), source.folder)
        added = self._tokenizer.added_tokens_decoder
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.eos_token_ids = frozenset({self._tokenizer.eos_token_id} - {None})
        # The Rust decoder is several times faster without its Python wrapper.
        self._decoder = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        if settings.chat_template:
            self._use_template(settings.chat_template)

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._decoder.decode(tokens))

    def render_chat(self, messages: list[dict[str, Any]], **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise ChatTemplateError(
                "This model has no chat template. Use /v1/completions, or serve it with "
                "--chat-template."
            )
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ChatTemplateError(f"The chat template refuses these messages: {error}") from error

    def _use_template(self, given: str) -> None:
        is_inline = "{{" in given or "{%" in given
        self._tokenizer.chat_template = given if is_inline else read_text(user_path(given))
        try:
            self.render_chat([{"role": "user", "content": "Hello"}])
        except ChatTemplateError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise UsageError(f"--chat-template, line {cause.lineno}: {cause.message}") from None

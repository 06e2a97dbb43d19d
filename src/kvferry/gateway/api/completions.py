"""OpenAI's text completions."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from kvferry.gateway.api.openai import (
    ChunkUsage,
    OpenAiAdapter,
    OpenAiFinishReason,
    ReplyHead,
    TextBody,
)
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import text_of


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: OpenAiFinishReason | None
    token_ids: list[int] | UnsetType = UNSET


class TextCompletion(ReplyHead):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: ChunkUsage = UNSET


class CompletionsAdapter(OpenAiAdapter[TextBody]):
    route = "POST /v1/completions"
    summary = "Continue a text."
    body_type = TextBody
    reply_type = chunk_type = TextCompletion

    def _chunk(self, deltas: list[OutputDelta], usage: ChunkUsage) -> TextCompletion:
        choices = [self._choice(delta) for delta in deltas]
        return TextCompletion(*self._head, "text_completion", choices, usage)

    _reply = _chunk

    def _choice(self, delta: OutputDelta) -> TextChoice:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        finish = end.finish if (end := delta.end) else None
        text = text_of(delta.events)
        return TextChoice(delta.index, text, logprobs, finish, self._token_ids(delta))

    def _logprobs(self, delta: OutputDelta) -> TextLogprobs:
        text = self._token_text
        return TextLogprobs(
            tokens=[text(token) for token in delta.tokens],
            token_logprobs=[logprobs.chosen for logprobs in delta.logprobs],
            top_logprobs=[
                {text(id): value for id, value in (*logprobs.top, (token, logprobs.chosen))}
                for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True)
            ],
            text_offset=delta.offsets,
        )

"""vLLM's routes between text and tokens."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from kvferry.config.bounds import NonNegativeInt
from kvferry.gateway.api.adapter import TokenizerRoute
from kvferry.gateway.api.unsupported import refuse_unsupported
from kvferry.gateway.generation_request import (
    ChatMessage,
    ChatRequest,
    Effort,
    Json,
    TextRequest,
    Tool,
)
from kvferry.gateway.http.body_reader import parse
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.input_processor import InputProcessor

_MOST_TEXT_BYTES = 16 << 20
"""A token may spell a hundred characters, so a small body could ask for a huge reply."""


class TokenizeBody(Struct):
    """It has either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    tools: Annotated[list[Tool], Meta(max_length=512)] = []


class TextToTokenize(TextRequest, kw_only=True):
    prompt: str
    return_token_strs: bool = False


class ChatToTokenize(ChatRequest, kw_only=True):
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class TokenizeRoute(TokenizerRoute[TextToTokenize | ChatToTokenize]):
    route = "POST /tokenize"
    summary = "Tokenize a prompt or a chat."
    body_type = TokenizeBody
    reply_type = Tokenized

    @classmethod
    def parse(cls, content: Json) -> TextToTokenize | ChatToTokenize:
        refuse_unsupported(content, TokenizeBody)
        if ("prompt" in content) == ("messages" in content):
            raise ApiError(400, "Send either prompt or messages.", param="prompt")
        if "prompt" in content:
            parse(content, TokenizeBody)  # The chat's fields aren't used, but must be valid.
            return parse(content, TextToTokenize)
        return parse(content, ChatToTokenize)

    @staticmethod
    def answer(
        body: TextToTokenize | ChatToTokenize, tokens: Sequence[int], inputs: InputProcessor
    ) -> Tokenized:
        ids = list(tokens)
        names = inputs.tokenizer.token_names(ids) if body.return_token_strs else None
        return Tokenized(len(ids), inputs.max_model_len, ids, names)


class DetokenizeBody(Struct):
    tokens: list[NonNegativeInt]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


class DetokenizeRoute(TokenizerRoute[TextRequest]):
    route = "POST /detokenize"
    summary = "Turn tokens into text."
    body_type = DetokenizeBody
    input_fields = ("tokens",)
    reply_type = Detokenized

    @classmethod
    def parse(cls, content: Json) -> TextRequest:
        body = parse(content, DetokenizeBody)
        return TextRequest(model=body.model, prompt=[*body.tokens])

    @staticmethod
    def answer(body: TextRequest, tokens: Sequence[int], inputs: InputProcessor) -> Detokenized:
        if sum(len(inputs.tokenizer.token_bytes(token)) for token in tokens) > _MOST_TEXT_BYTES:
            message = f"These tokens spell over {_MOST_TEXT_BYTES} bytes. Send them in parts."
            raise ApiError(400, message, param="tokens")
        return Detokenized(inputs.tokenizer.decode_with_special(list(tokens)))

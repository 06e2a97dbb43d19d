"""The JSON of replies, for the OpenAPI document. The tests hold real replies to it."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta


class ErrorDetail(TypedDict):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


class Status(TypedDict):
    status: str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Choice(TypedDict):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: NotRequired[list[int]]


class _Completion(TypedDict):
    id: str
    created: int
    model: str
    usage: NotRequired[Usage | None]


class TextChoice(_Choice):
    text: str


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]


class ChatChoice(_Choice):
    message: ReplyMessage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChunkChoice(_Choice):
    delta: ReplyMessage


class ChatChunk(_Completion):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Generated(TypedDict):
    text: list[str]


class Benchmarked(TypedDict):
    request_id: str
    generated_text: str
    num_output_tokens_cf: int
    per_token_latency: list[Annotated[list[float], Meta(min_length=2, max_length=2)]]

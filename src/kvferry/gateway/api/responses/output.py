"""A response and its output items, in the shapes of OpenAI's API."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from kvferry.gateway.api.chat import TokenLogprob
from kvferry.gateway.api.responses.request import EchoedOptions
from kvferry.gateway.generation_request import Json

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseStatus = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob] = []
    annotations: list[Json] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText] = []
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText] = []
    summary: list[Json] = []
    encrypted_content: str | UnsetType = UNSET


class CallItem(Struct):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallItem(CallItem, tag="function_call"):
    arguments: str = ""


class CustomCallItem(CallItem, tag="custom_tool_call"):
    input: str = ""


class SearchCallItem(Struct, tag="tool_search_call"):
    id: str
    status: ItemStatus
    call_id: str
    arguments: Any = {}
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | SearchCallItem


class InputTokenDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokenDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokenDetails
    output_tokens: int
    output_tokens_details: OutputTokenDetails
    total_tokens: int


class ResponseError(Struct):
    code: Literal[
        "server_error", "rate_limit_exceeded", "invalid_prompt", "context_length_exceeded"
    ]
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(EchoedOptions, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    model: str
    status: ResponseStatus
    completed_at: int | None
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    truncation: Literal["disabled"] = "disabled"
    service_tier: Literal["default"] = "default"
    max_tool_calls: None = None

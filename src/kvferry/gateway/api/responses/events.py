"""The events of a streamed response."""

from msgspec import UNSET, Struct, UnsetType

from kvferry.gateway.api.chat import TokenLogprob
from kvferry.gateway.api.responses.output import (
    OutputItem,
    OutputText,
    ReasoningText,
    ResponseObject,
)
from kvferry.gateway.http.errors import ErrorDetail


class ResponseEvent(Struct):
    """Any event of a stream. Its type decides which of the optional fields it has."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    code: str | UnsetType | None = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: ErrorDetail | UnsetType = UNSET
    """OpenAI documents the three fields above, but sends this one, and clients look for it."""

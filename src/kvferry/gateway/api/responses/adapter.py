"""The route `POST /v1/responses`."""

import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from starlette.responses import Response

from kvferry.gateway.api.responses.encoder import OVERFLOW_CODES, ResponseEncoder
from kvferry.gateway.api.responses.events import ResponseEvent
from kvferry.gateway.api.responses.ids import RESPONSE_PREFIX
from kvferry.gateway.api.responses.output import ResponseObject
from kvferry.gateway.api.responses.request import ResponsesBody, ResponsesRequest, convert
from kvferry.gateway.api.unsupported import parse_supported
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import ApiError

_OWN_PARAMS = {"messages": "input", "response_format": "text.format"}


class ResponsesAdapter(ResponseEncoder):
    route = "POST /v1/responses"
    summary = "Create a response, as in OpenAI's Responses API."
    id_prefix = RESPONSE_PREFIX
    body_type = ResponsesBody
    input_fields = ("input", "instructions")
    schema_fields = ("tools", "tool_choice", "text", "response_format")
    reply_type = ResponseObject
    chunk_type = ResponseEvent

    @classmethod
    def parse(
        cls,
        content: Json,
        history: Sequence[Json] = (),
        referable: Mapping[str, Json] = MappingProxyType({}),
    ) -> ResponsesRequest:
        """`history` has the items of earlier responses, and `referable` items by their ids."""
        body = parse_supported(content, ResponsesBody)
        return convert(body, history, referable, int(time.time()))

    @classmethod
    def schema_bytes_in_input(cls, body: ResponsesRequest) -> int:
        return body.added_tool_bytes

    def own_error(self, error: ApiError) -> ApiError:
        is_overflow = error.code in OVERFLOW_CODES
        param = _OWN_PARAMS.get(error.param or "", error.param)
        code = "context_length_exceeded" if is_overflow else error.code
        own = ApiError(
            error.status, str(error), param=param, code=code, retry_after_s=error.retry_after_s
        )
        if is_overflow and self.is_stream:
            return _StreamedError(own, self.stream_start() + self.stream_error(own))
        return own


class _StreamedError(ApiError):
    """Codex gives up at a 400. It recognises an overflow only if a stream reports it."""

    def __init__(self, error: ApiError, events: bytes) -> None:
        super().__init__(error.status, str(error), param=error.param, code=error.code)
        self._events = events

    def response(self, path: str) -> Response:
        return Response(self._events, media_type=ResponsesAdapter.stream_media_type.decode())

"""Errors in OpenAI's shape."""

from typing import Any, Literal

import msgspec
from starlette.responses import Response

from kvferry.protocol.errors import Failure

ErrorType = Literal["invalid_request_error", "server_error"]

_STATUS = {"cancelled": 400, "too_long": 400, "engine_refused": 400, "crashes_instances": 422}
"""Clients' libraries don't retry these. Any other failure is a 503, except the one below."""
_STATUS["invalid_tool_call"] = 502
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ErrorDetail(msgspec.Struct):
    message: str
    type: ErrorType
    param: str | None
    code: str | None


class Error(msgspec.Struct):
    error: ErrorDetail


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, failure: Failure) -> "ApiError":
        return cls(_STATUS.get(failure.code, 503), failure.message, code=failure.code)

    def body(self) -> Error:
        kind: ErrorType = "invalid_request_error" if self.status < 500 else "server_error"
        return Error(ErrorDetail(str(self), kind, self.param, self.code))

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, _HEADERS.get(self.status))

"""Who may use which routes, and reading what they send."""

import hmac
import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from kvferry.gateway.errors import ApiError
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.addresses import is_loopback

T = TypeVar("T")


def check_api_access(request: Request, settings: GatewaySettings) -> None:
    if settings.api_key:
        _check_key(request, settings.api_key, "--api-key")


def check_admin_access(request: Request, settings: GatewaySettings) -> None:
    if settings.admin_key:
        _check_key(request, settings.admin_key, "--admin-key")
    elif not is_loopback(settings.host):
        raise ApiError(403, f"On {settings.host}, the admin routes are off without --admin-key.")
    elif request.headers.get("origin", own := str(request.base_url).rstrip("/")) != own:
        raise ApiError(403, "A web page of another origin can't use the admin routes.")


async def read_object(request: Request, settings: GatewaySettings) -> dict[str, Any]:
    """The body's JSON object, without its nulls: clients send null for a field left out."""
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > (limit := settings.max_body_bytes):
                raise ApiError(413, f"The body is over {limit} bytes (--max-body-bytes).")
        content = msgspec.json.decode(body or b"{}")
    except ClientDisconnect:
        raise ApiError(400, "The client left before its body was complete.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body isn't valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {name: value for name, value in content.items() if value is not None}


def parse(content: dict[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`", "").partition(" - at $.")
        named = re.search(r"field (\w+)$", problem)
        param = path or (named[1] if named else None)
        message = f"Invalid {path}: {problem}." if path else f"{problem}."
        raise ApiError(400, message, param=param) from None


def _check_key(request: Request, key: str, flag: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
        message = f"This route needs the server's {flag} as a bearer token."
        raise ApiError(401, message, code="invalid_api_key")

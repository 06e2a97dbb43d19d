"""Who may use which routes."""

import hmac
from typing import Literal

from starlette.datastructures import Headers
from starlette.requests import Request

from kvferry.gateway.errors import ApiError
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.addresses import is_loopback

Access = Literal["anyone", "api", "admin"]


def check_access(request: Request, access: Access, settings: GatewaySettings) -> None:
    if access == "api" and settings.api_key:
        _check_key(request, settings.api_key, "--api-key")
    elif access == "admin" and settings.admin_key:
        _check_key(request, settings.admin_key, "--admin-key")
    elif access == "admin":
        if not is_loopback(host := settings.host):
            raise ApiError(403, f"On {host}, the admin routes are off without --admin-key.")
        _check_origin(request)


def _check_key(request: Request, key: str, flag: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), key.encode()):
        message = f"This route needs the server's {flag} as a bearer token."
        raise ApiError(401, message, code="invalid_api_key")


def _check_origin(request: Request) -> None:
    headers = request.headers
    own = f"{request.scope['scheme']}://{(host := headers.get('host', ''))}"
    if headers.get("origin", own) != own:
        raise ApiError(403, "A web page of another origin can't use the admin routes.")
    # Any site can point its own name at loopback, and its pages are then of our origin.
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if _is_browser(headers) and not (is_loopback(name) or name.endswith(".localhost")):
        message = "Without --admin-key, a browser reaches the admin routes only through localhost."
        raise ApiError(403, message)


def _is_browser(headers: Headers) -> bool:
    if "origin" in headers or headers.get("user-agent", "").startswith("Mozilla/"):
        return True
    # A script can change the user agent, but can't drop the language. Node.js names one too, but
    # with a fetch mode, which a browser sends to no name that lacks a certificate.
    return "accept-language" in headers and "sec-fetch-mode" not in headers

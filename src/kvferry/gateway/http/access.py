"""Who may use which routes."""

import hmac
import ipaddress
from collections.abc import Collection
from typing import Literal

from starlette.requests import Request

from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.settings import GatewaySettings
from kvferry.rpc.addresses import is_loopback

Access = Literal["anyone", "api", "admin"]


def check_access(request: Request, access: Access, settings: GatewaySettings) -> None:
    if access == "api" and settings.api_key:
        key = _checked_key(request, settings.api_key, "--api-key", also_header=True)
        request.state.api_key = key
    elif access == "admin" and settings.admin_key:
        _checked_key(request, [settings.admin_key], "--admin-key")
    elif access == "admin":
        if not is_loopback(host := settings.host):
            raise ApiError(403, f"On {host}, the admin routes are off without --admin-key.")
        _check_page(request, settings, (), "Set --admin-key to allow it.")
    elif not settings.api_key:
        way_out = "Set --api-key, or add it to --allowed-origins."
        _check_page(request, settings, settings.allowed_origins, way_out)


def api_key(request: Request) -> str | None:
    """The key that the request came with, if the server has any."""
    return getattr(request.state, "api_key", None)


def _checked_key(
    request: Request, keys: Collection[str], flag: str, *, also_header: bool = False
) -> str:
    """A client of Anthropic's may send both headers, with a placeholder in one of them."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [token] if scheme.lower() == "bearer" else []
    if also_header:
        given += request.headers.getlist("x-api-key")[:1]
    for one in given:
        for key in keys:
            if hmac.compare_digest(one.encode("latin-1"), key.encode()):
                return key
    ways = "as a bearer token or in x-api-key" if also_header else "as a bearer token"
    raise ApiError(401, f"This route needs the server's {flag} {ways}.", code="invalid_api_key")


def _check_page(
    request: Request, settings: GatewaySettings, allowed: Collection[str], way_out: str
) -> None:
    """Without a key, nothing else keeps out the web pages that a user has open."""
    if "*" in allowed:
        return
    headers = request.headers
    own = f"{request.scope['scheme']}://{(host := headers.get('host', ''))}"
    if (origin := headers.get("origin", own)) != own and origin not in allowed:
        raise ApiError(403, f"A web page of another origin can't use this route. {way_out}")
    # Any site can point its own name at loopback, and its pages are then of our origin.
    name = _name_in(host)
    names = (_name_in(origin.partition("://")[2]) for origin in allowed)
    if _may_be_a_site(name) and is_loopback(settings.host) and name not in names:
        raise ApiError(403, f"The Host header names another site than localhost. {way_out}")


def _name_in(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()


def _may_be_a_site(name: str) -> bool:
    """Nobody can register an address, or a name without a dot."""
    if "." not in name or name.endswith(".localhost"):
        return False
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return True
    return False

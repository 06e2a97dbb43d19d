"""A route, declared once for the router, the access check and the OpenAPI document."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvferry.gateway.http.access import Access, check_access
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.request_host import SHUTTING_DOWN
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.tenants.keys import ApiKeys


@dataclass(frozen=True)
class Endpoint:
    method_and_path: str
    handler: Callable[[Request], Awaitable[Response]]
    access: Access
    summary: str | None = None
    """A route without a summary is internal, and is left out of the document."""
    reply: Any = None
    """The type of the JSON reply, or the media type of any other."""
    _: KW_ONLY
    body: Any = None
    status: int = 200
    stream: tuple[bytes, Any] | None = None
    """With `"stream": true`: the media type, and the type of each item."""

    def route(self, settings: GatewaySettings, keys: ApiKeys) -> Route:
        async def guarded(http: Request) -> Response:
            check_access(http, self.access, settings, keys)
            try:
                return await self.handler(http)
            except asyncio.CancelledError:  # Uvicorn cancels a handler only when it stops.
                raise ApiError.of(SHUTTING_DOWN) from None

        method, path = self.method_and_path.split()
        return Route(path, guarded, methods=[method])

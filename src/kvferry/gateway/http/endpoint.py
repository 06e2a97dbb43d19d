"""A route, declared once for the router, the access check and the OpenAPI document."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvferry.gateway.gateway import SHUTTING_DOWN
from kvferry.gateway.http.access import Access, check_access
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.settings import GatewaySettings


@dataclass(frozen=True)
class Endpoint:
    line: str
    """Its method and its path."""
    answer: Callable[[Request], Awaitable[Response]]
    access: Access
    summary: str | None = None
    """Without one it is internal, and isn't in the document."""
    reply: Any = None
    """The type of its JSON, or else its media type."""
    _: KW_ONLY
    body: Any = None
    status: int = 200
    stream: tuple[bytes, Any] | None = None
    """With `"stream": true`: the media type, and the type of each item."""

    def route(self, settings: GatewaySettings) -> Route:
        async def guarded(http: Request) -> Response:
            check_access(http, self.access, settings)
            try:
                return await self.answer(http)
            except asyncio.CancelledError:  # By uvicorn, which does so only when it stops.
                raise ApiError.of(SHUTTING_DOWN) from None

        method, path = self.line.split()
        return Route(path, guarded, methods=[method])

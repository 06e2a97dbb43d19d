"""/health, /ready and /metrics, on the port of a scheduler or an instance."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from kvferry.protocol.errors import CallError

_METRICS_TYPE = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_IDLE_CONNECTION_S = 75


class Probes:
    def __init__(
        self, why_unready: Callable[[], str | None], metrics: Callable[[], Awaitable[bytes]]
    ) -> None:
        self._why_unready = why_unready
        self._metrics = metrics
        self._server = web.Server(
            self._answer, access_log=None, keepalive_timeout=_IDLE_CONNECTION_S
        )

    async def accept(self, sock: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(self._server, sock)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        try:
            match request.path:
                case "/health":
                    return web.json_response({"status": "ok"})
                case "/ready" if why := self._why_unready():
                    raise CallError(503, why, "not_ready")
                case "/ready":
                    return web.json_response({"status": "ready"})
                case "/metrics":
                    return web.Response(body=await self._metrics(), headers=_METRICS_TYPE)
            raise CallError(
                404, "This port has /health, /ready and /metrics. Gateways have the API."
            )
        except CallError as error:
            status, message, code, _ = error.fields
            return web.json_response({"error": {"message": message, "code": code}}, status=status)

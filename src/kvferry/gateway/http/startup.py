"""Answers on the port until a gateway can, so that probes pass while a model is fetched."""

import asyncio
import atexit
import socket
import threading

import uvloop
from starlette.types import Receive, Scope, Send

from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.gateway.http.server import HttpServer
from kvferry.gateway.settings import GatewaySettings

_PROBES = {"/health": {"status": "ok"}, "/is_ready": False}
_EXIT_WAIT_S = 5.0


class StartupServer:
    """It has a thread of its own, since the main one blocks on downloads and imports."""

    def __init__(self, settings: GatewaySettings, listener: socket.socket) -> None:
        self._http = HttpServer(_still_loading, settings)
        self._loop = uvloop.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener.dup(),), daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def close(self) -> None:
        """Clients that have connected already are still answered."""
        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(self._closed.set)

    def _end(self) -> None:
        """If uvloop still runs in another thread as Python exits, the process may crash."""
        self.close()
        self._thread.join(_EXIT_WAIT_S)

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            self._http.listen(listener)
            serving = asyncio.create_task(self._http.serve(sockets=[]))
            await self._closed.wait()
            self._http.leave_port()
            self._http.should_exit = True
            await serving

        self._loop.run_until_complete(serve())
        self._loop.close()


async def _still_loading(scope: Scope, receive: Receive, send: Send) -> None:
    response = ApiError(503, "The model is still loading.", code="not_ready").response(
        scope["path"]
    )
    if scope["path"] in _PROBES:
        response = JsonResponse(_PROBES[scope["path"]])
    response.headers["Connection"] = "close"
    await response(scope, receive, send)

"""The HTTP server: uvicorn's, except that we accept its connections.

uvloop accepts one in each turn of its loop. The turns of a busy gateway are long, so a burst of
clients would wait for minutes, unseen, even for a refusal.
"""

import asyncio
import logging
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from kvferry.gateway.connection import Connection
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.tls import tls_context

log = logging.getLogger(__name__)

_BACKLOG = 4096
_ACCEPTS_A_TURN = 64
"""More would hold up the streams."""
_UNSENT_BYTES = 16 << 10
"""The kernel would take megabytes for each client that doesn't read."""
_OUT_OF_FILES_WAIT_S = 1.0
_LAST_WRITES_S = 2
_IDLE_CONNECTION_S = 75
"""Longer than clients and proxies keep one, so that they never reuse one that we are closing."""


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
        )
        super().__init__(config)
        self._settings = settings
        self._tls = tls_context(settings)
        self._listener: socket.socket | None = None
        self._openings: set[asyncio.Task[None]] = set()

    @property
    def is_replying(self) -> bool:
        """A reply outlives its ledger, and even its task, if the client is slow."""
        connections = cast(set[Connection], self.server_state.connections)
        return bool(self.server_state.tasks) or any(c.outlet.unsent_bytes for c in connections)

    def listen(self, listener: socket.socket) -> None:
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with suppress(OSError):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listener = listener
        self._watch_port()

    def leave_port(self) -> None:
        """Those who have connected already are still answered."""
        self._accept(_BACKLOG)
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
        self._listener = None

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would stop at a signal, but /ready has yet to say 503."""
        return nullcontext()

    def _watch_port(self) -> None:
        if self._listener:
            loop = asyncio.get_running_loop()
            loop.add_reader(self._listener.fileno(), self._accept, _ACCEPTS_A_TURN)

    def _accept(self, most: int) -> None:
        loop = asyncio.get_running_loop()
        while self._listener and (most := most - 1) >= 0:
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("Can't take a connection: %s. See `ulimit -n`.", error.strerror)
                loop.remove_reader(self._listener.fileno())
                loop.call_later(_OUT_OF_FILES_WAIT_S, self._watch_port)
                return
            self._openings.add(opening := loop.create_task(self._open(client)))
            opening.add_done_callback(self._openings.discard)

    async def _open(self, client: socket.socket) -> None:
        def connection() -> Connection:
            state = self.server_state
            return Connection(self._settings, config=self.config, server_state=state, app_state={})

        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                connection, client, ssl=self._tls
            )
        except OSError:  # It left, or failed the TLS handshake.
            client.close()

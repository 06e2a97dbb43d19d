"""The HTTP server: uvicorn's, except that we accept its connections.

uvloop accepts one in each turn of its loop. The turns of a busy gateway are long, so a burst of
clients would wait for minutes, unseen, even for a refusal.
"""

import asyncio
import errno
import heapq
import logging
import os
import resource
import socket
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import attrgetter
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.response_events import reporting_responses
from kvferry.gateway.http.tls import tls_context
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.events import Report

log = logging.getLogger(__name__)

_BACKLOG = 4096
_ACCEPTS_A_TURN = 64
"""Accepting more in one turn of the loop would stall the streams."""
_UNSENT_BYTES = 16 << 10
"""The kernel would take megabytes for each client that doesn't read."""
_OUT_OF_FILES_WAIT_S = 0.2
_GIVE_WAY_S = 2.0
"""A connection that has been idle for less is probably about to be used."""
_WARN_AGAIN_S = 60.0
_POLL_S = 0.05
_LEAST_RESERVED = 32
_RESERVED_SHARE = 8
_LAST_WRITES_S = 2
_IDLE_CONNECTION_S = 75
"""Longer than clients and proxies keep one, so that they never reuse one that we are closing."""


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, settings: GatewaySettings, report: Report | None = None
    ) -> None:
        config = uvicorn.Config(
            reporting_responses(app, report) if report else app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
        )
        super().__init__(config)
        self._settings = settings
        self._report = report
        self._warn_again_at = 0.0
        self._tls = tls_context(settings)
        self._listener: socket.socket | None = None
        self._openings: set[asyncio.Task[None]] = set()

    @property
    def _connections(self) -> set[HttpConnection]:
        return cast(set[HttpConnection], self.server_state.connections)

    async def finish_replies(self) -> None:
        """Wait for the replies that are under way. Later requests mustn't prolong a shutdown."""
        tasks, connections = set(self.server_state.tasks), set(self._connections)
        # A reply outlives its request, and even its task, if the client is slow.
        while not self.should_exit and (  # noqa: ASYNC110
            any(not task.done() for task in tasks)
            or any(connection.writer.unsent_bytes for connection in connections)
        ):
            await asyncio.sleep(_POLL_S)

    def listen(self, listener: socket.socket) -> None:
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with suppress(OSError):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listener = listener
        self._watch_port()

    def leave_port(self) -> None:
        """Clients that have connected already are still answered."""
        self._accept(_BACKLOG)
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
        self._listener = None

    def end_keep_alive(self) -> None:
        """Every reply from now on closes its connection, so that clients go elsewhere."""
        self.config.encoded_headers.append((b"connection", b"close"))

    def close_used_connections(self) -> None:
        """At once if it is idle, and otherwise after its reply. A new one may send its request."""
        for connection in [one for one in self._connections if one.cycle]:
            connection.shutdown()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would stop at a signal, but /ready has yet to say 503."""
        return nullcontext()

    def _watch_port(self) -> None:
        if self._listener:
            loop = asyncio.get_running_loop()
            loop.add_reader(self._listener.fileno(), self._accept, _ACCEPTS_A_TURN)

    def _accept(self, most: int) -> None:
        loop = asyncio.get_running_loop()
        for accepted in range(most):
            if not self._listener:
                return
            try:
                check_file_reserve(self._listener.fileno())
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                if not accepted:  # Otherwise it isn't known that anyone is waiting.
                    self._wait_for_files(self._listener, error)
                return
            self._openings.add(opening := loop.create_task(self._open(client)))
            opening.add_done_callback(self._openings.discard)

    def _wait_for_files(self, listener: socket.socket, error: OSError) -> None:
        """Idle connections give way to the clients that are waiting."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        if now >= self._warn_again_at:
            self._warn_again_at = now + _WARN_AGAIN_S
            log.warning("Can't take a connection: %s. See `ulimit -n`.", error.strerror)
        idle = (c for c in self._connections if c.is_idle and now - c.active_at > _GIVE_WAY_S)
        for connection in heapq.nsmallest(_ACCEPTS_A_TURN, idle, attrgetter("active_at")):
            connection.writer.abort()  # Over TLS, `close` would wait for the client.
        loop.remove_reader(listener.fileno())
        loop.call_later(_OUT_OF_FILES_WAIT_S, self._watch_port)

    async def _open(self, client: socket.socket) -> None:
        def connection() -> HttpConnection:
            state = self.server_state
            return HttpConnection(
                self._settings, self._report, config=self.config, server_state=state, app_state={}
            )

        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                connection, client, ssl=self._tls
            )
        except OSError:  # It left, or failed the TLS handshake.
            client.close()


def check_file_reserve(any_open_file: int) -> None:
    """Raises `OSError` if the next file would be a reserved one.

    A new file gets the lowest free number, so the reserve is the highest numbers, and nothing has
    to be counted.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = min(max(_LEAST_RESERVED, limit // _RESERVED_SHARE), limit // 2)
    os.close(lowest_free := os.dup(any_open_file))
    if limit != resource.RLIM_INFINITY and lowest_free >= limit - reserved:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

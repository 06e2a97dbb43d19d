"""One TCP port for all that a process serves: links, KV copies, and HTTP for probes.

A connection begins with a zero byte, the length of its route and the route. Anything else is HTTP.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import family_of, join_address, route_of, split_address

Accept = Callable[[socket.socket], Coroutine[Any, Any, None]]
"""It owns the socket from then on."""

_BACKLOG = 4096
_ROUTE_WAIT_S = 10.0
_ACCEPT_RETRY_S = 0.1


def preamble(address: str) -> bytes:
    """What to send first, on a connection to that address."""
    route = route_of(address).encode()
    return bytes((0, len(route))) + route if route else b""


class Port:
    def __init__(self, listen: str) -> None:
        host, number = split_address(listen)
        try:
            self._listener = socket.create_server(
                (host, number), family=family_of(host), backlog=_BACKLOG
            )
        except OSError as error:
            why = f"Can't listen on {listen}: {error.strerror}. Choose another --listen."
            raise UsageError(why) from None
        self._listener.setblocking(False)
        self.address = join_address(host, self._listener.getsockname()[1])
        """As peers are told it."""
        self._routes: dict[bytes, Callable[[socket.socket], object]] = {}

    @asynccontextmanager
    async def route(self, name: str, accept: Accept) -> AsyncIterator[str]:
        """Yields the route's address. Its connections end with the context."""
        connections: set[asyncio.Task[None]] = set()

        def begin(sock: socket.socket) -> None:
            connections.add(task := asyncio.create_task(accept(sock)))
            task.add_done_callback(connections.discard)

        self._routes[name.encode()] = begin
        try:
            yield f"{self.address}/{name}"
        finally:
            del self._routes[name.encode()]
            for task in connections:
                task.cancel()

    async def run(self, on_http: Callable[[socket.socket], Awaitable[object]]) -> NoReturn:
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                        tasks.create_task(self._dispatch(sock, on_http))
                    except OSError:  # out of files, or the caller has already left
                        await asyncio.sleep(_ACCEPT_RETRY_S)

    async def _dispatch(
        self, sock: socket.socket, on_http: Callable[[socket.socket], Awaitable[object]]
    ) -> None:
        with suppress(OSError, KeyError):
            async with asyncio.timeout(_ROUTE_WAIT_S):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await _until_readable(sock)
                if sock.recv(1, socket.MSG_PEEK) == b"\0":
                    _, length = await _receive(sock, 2)
                    self._routes[await _receive(sock, length)](sock)
                else:
                    await on_http(sock)
            return
        sock.close()


async def _until_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())


async def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionResetError
        data += more
    return data

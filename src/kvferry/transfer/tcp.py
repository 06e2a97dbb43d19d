"""Blocks over TCP, a connection for each fetch.

The reader sends a list of keys. The server answers with the blocks of the longest prefix of them
that it holds, and then with an empty one. Each of these follows its length. A key is rooted in the
model's fingerprint, so a peer with another KV format holds none of them.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import aclosing
from typing import NoReturn

import msgspec

from kvferry.protocol.keys import Key
from kvferry.protocol.streams import Blocks

log = logging.getLogger(__name__)

Lend = Callable[[list[Key]], Blocks]

_MAX_ASK_BYTES = 16 << 20


class TcpBackend:
    def __init__(self, lend: Lend, timeout_s: float) -> None:
        self._lend = lend
        self._timeout_s = timeout_s
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        host, port = self._listener.getsockname()
        self.address = f"{host}:{port}"

    async def serve(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        with self._listener:
            async with asyncio.TaskGroup() as readers:
                while True:
                    connection, _ = await loop.sock_accept(self._listener)
                    readers.create_task(self._answer(connection))

    async def fetch(self, source: str, keys: list[Key], block_bytes: int) -> Blocks:
        """Raises `OSError` if the source breaks or stalls."""
        host, _, port = source.rpartition(":")
        with socket.socket() as connection:
            _prepare(connection)
            async with asyncio.timeout(self._timeout_s):
                await asyncio.get_running_loop().sock_connect(connection, (host, int(port)))
            ask = msgspec.msgpack.encode(keys)
            await self._send(connection, len(ask).to_bytes(4) + ask)
            buffer = memoryview(bytearray(block_bytes))
            for _ in keys:
                if await self._receive_number(connection) != block_bytes:
                    return
                await self._receive(connection, buffer)
                yield buffer

    async def _answer(self, connection: socket.socket) -> None:
        with connection:
            try:
                _prepare(connection)
                size = await self._receive_number(connection)
                if size > _MAX_ASK_BYTES:
                    return
                ask = memoryview(bytearray(size))
                await self._receive(connection, ask)
                keys = msgspec.msgpack.decode(ask, type=list[Key])
                async with aclosing(self._lend(keys)) as blocks:
                    async for data in blocks:
                        await self._send(connection, len(data).to_bytes(4))
                        await self._send(connection, data)
                await self._send(connection, bytes(4))
            except (OSError, msgspec.DecodeError) as error:
                log.debug("A reader of blocks went away: %r", error)

    async def _send(self, connection: socket.socket, data: bytes | memoryview) -> None:
        async with asyncio.timeout(self._timeout_s):
            await asyncio.get_running_loop().sock_sendall(connection, data)
        await asyncio.sleep(0)  # A fast peer must not keep heartbeats and tokens waiting.

    async def _receive(self, connection: socket.socket, buffer: memoryview) -> None:
        while buffer:
            async with asyncio.timeout(self._timeout_s):
                size = await asyncio.get_running_loop().sock_recv_into(connection, buffer)
            if not size:
                raise ConnectionResetError("the peer closed the connection")
            buffer = buffer[size:]

    async def _receive_number(self, connection: socket.socket) -> int:
        buffer = memoryview(bytearray(4))
        await self._receive(connection, buffer)
        return int.from_bytes(buffer)


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

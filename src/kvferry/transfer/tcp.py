"""Blocks over TCP, a connection for each fetch.

The reader sends a length and a list of keys. The server answers with a count, and then the bytes
of that many blocks: the longest prefix of the keys that it holds. A key is rooted in the model's
fingerprint, so a peer with another KV format holds none of them.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import NoReturn

import msgspec

from kvferry.protocol.engine import BlockMemory
from kvferry.protocol.keys import Key

log = logging.getLogger(__name__)

Lend = Callable[[list[Key]], AbstractContextManager[list[int]]]
"""Pins the blocks of a prefix of the keys, for as long as the context lasts."""

_MAX_ASK_BYTES = 16 << 20


class TcpBackend:
    def __init__(self, memory: BlockMemory, lend: Lend, timeout_s: float) -> None:
        self._memory = memory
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

    async def fetch(self, source: str, keys: list[Key], blocks: list[int]) -> AsyncIterator[int]:
        """Yield each block once it is written. Raises `OSError` if the source breaks or stalls."""
        host, _, port = source.rpartition(":")
        with socket.socket() as connection:
            _prepare(connection)
            async with asyncio.timeout(self._timeout_s):
                await asyncio.get_running_loop().sock_connect(connection, (host, int(port)))
            ask = msgspec.msgpack.encode(keys)
            await self._send(connection, len(ask).to_bytes(4) + ask)
            count = await self._receive_number(connection)
            buffer = memoryview(bytearray(self._memory.block_bytes))
            for block in blocks[:count]:
                await self._receive(connection, buffer)
                self._memory.write(block, buffer)
                yield block

    async def _answer(self, connection: socket.socket) -> None:
        with connection:
            try:
                _prepare(connection)
                size = await self._receive_number(connection)
                if size > _MAX_ASK_BYTES:
                    return
                ask = memoryview(bytearray(size))
                await self._receive(connection, ask)
                with self._lend(msgspec.msgpack.decode(ask, type=list[Key])) as blocks:
                    await self._send(connection, len(blocks).to_bytes(4))
                    for block in blocks:
                        await self._send(connection, self._memory.read(block))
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

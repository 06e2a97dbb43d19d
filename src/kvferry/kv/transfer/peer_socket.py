"""A stream socket that sends and receives in place, with no buffer unless it encrypts."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from kvferry.rpc.framing import HEADER_BYTES, FrameTooLargeError, msgpack_frame, read_frame

if TYPE_CHECKING:
    from kvferry.rpc.encryption.records import RecordCipher

T = TypeVar("T")

_MAX_VALUE_BYTES = 16 << 20
_MAX_LOW_WATER_BYTES = 1 << 20


class PeerSocket:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.resources = ExitStack()
        """What is closed with the connection."""
        self.resources.enter_context(sock)
        self.cipher: RecordCipher | None = None
        """With one, the peer must receive in the same sizes as were sent."""

    @property
    def is_closed_by_peer(self) -> bool:
        try:
            return not self.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False

    def close(self) -> None:
        self.resources.close()

    async def send(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        await (self.cipher.send(view, self._send_raw) if self.cipher else self._send_raw(view))

    async def receive_into(self, buffer: memoryview) -> None:
        raw = self._receive_raw
        await (self.cipher.receive(buffer, raw) if self.cipher else raw(buffer))

    async def receive(self, size: int) -> bytes:
        await self.receive_into(memoryview(buffer := bytearray(size)))
        return bytes(buffer)

    async def send_value(self, value: Any) -> None:
        whole = memoryview(msgpack_frame(value))
        for part in (whole[:HEADER_BYTES], whole[HEADER_BYTES:]) if self.cipher else (whole,):
            await self.send(part)

    async def receive_value(self, shape: type[T]) -> T:
        try:
            payload = await read_frame(self.receive, _MAX_VALUE_BYTES)
            return msgspec.msgpack.decode(payload, type=shape)
        except (FrameTooLargeError, msgspec.DecodeError) as error:
            raise ConnectionError(f"the peer sent a bad message: {error}") from None

    async def send_files(self, files: list[int]) -> None:
        await _retry(partial(socket.send_fds, self.socket, [b"f"], files), self._until_writable)

    async def receive_files(self, most: int) -> list[int]:
        """Returns file descriptors, which are closed with the connection."""
        receive = partial(socket.recv_fds, self.socket, 1, most)
        _, files, *_ = await _retry(receive, self._until_readable)
        for file in files:
            self.resources.callback(os.close, file)
        if not files:
            raise ConnectionResetError("the peer sent no file")
        return files

    async def _send_raw(self, rest: memoryview) -> None:
        while rest:
            rest = rest[await _retry(partial(self.socket.send, rest), self._until_writable) :]

    async def _receive_raw(self, buffer: memoryview) -> None:
        while buffer:
            wait = partial(self._until_received, min(len(buffer), _MAX_LOW_WATER_BYTES))
            if not (size := await _retry(partial(self.socket.recv_into, buffer), wait)):
                raise ConnectionResetError("the peer closed the connection")
            buffer = buffer[size:]

    async def _until_received(self, size: int) -> None:
        """Waking for each packet would cost as much as copying it. A close ends the wait too."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
        await self._until_readable()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    async def _until_readable(self) -> None:
        loop = asyncio.get_running_loop()
        await self._until(loop.add_reader, loop.remove_reader)

    async def _until_writable(self) -> None:
        loop = asyncio.get_running_loop()
        await self._until(loop.add_writer, loop.remove_writer)

    async def _until(self, watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
        able, file = asyncio.Event(), self.socket.fileno()
        watch(file, able.set)
        try:
            await able.wait()
        finally:
            unwatch(file)


async def _retry(call: Callable[[], T], wait: Callable[[], Awaitable[None]]) -> T:
    while True:
        try:
            return call()
        except BlockingIOError:
            await wait()

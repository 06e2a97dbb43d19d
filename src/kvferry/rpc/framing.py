"""The framing of every internal stream: a payload's length in four bytes, and then the payload."""

import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import msgspec

HEADER_BYTES = 4

_encode_into = msgspec.msgpack.Encoder().encode_into


class FrameTooLargeError(ValueError):
    pass


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES) + payload


def msgpack_frame(value: object) -> bytearray:
    """Encodes in place, since a value may hold megabytes of KV."""
    buffer = bytearray()
    _encode_into(value, buffer, HEADER_BYTES)
    buffer[:HEADER_BYTES] = (len(buffer) - HEADER_BYTES).to_bytes(HEADER_BYTES)
    return buffer


async def read_frame(read_exactly: Callable[[int], Awaitable[bytes]], limit: int = 2**32) -> bytes:
    """Returns the next payload. One of over `limit` bytes is refused before it is read."""
    if (size := int.from_bytes(await read_exactly(HEADER_BYTES))) > limit:
        raise FrameTooLargeError(f"it has {size} bytes")
    return await read_exactly(size)


def receive_frame(sock: socket.socket) -> bytearray:
    """Blocks for the next payload. Raises `ConnectionError` if the peer closes first."""
    return _receive_exactly(sock, int.from_bytes(_receive_exactly(sock, HEADER_BYTES)))


def receive_frames(sock: socket.socket) -> Iterator[bytearray]:
    """Blocks for each payload, until the peer closes."""
    with suppress(ConnectionError):
        while True:
            yield receive_frame(sock)


def _receive_exactly(sock: socket.socket, size: int) -> bytearray:
    rest = memoryview(buffer := bytearray(size))
    while rest:
        if not (received := sock.recv_into(rest, len(rest), socket.MSG_WAITALL)):
            raise ConnectionResetError("the peer closed the connection")
        rest = rest[received:]
    return buffer

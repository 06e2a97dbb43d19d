"""What uvicorn writes to, in place of a connection's transport."""

import asyncio
from collections.abc import Callable

_SLICE_BYTES = 16 << 10
"""A TLS transport takes a write of any size, and then doesn't tell how much of it has left."""


class BufferedWriter:
    """Holds a write until the loop's next turn, so that a head leaves with its body."""

    def __init__(self, transport: asyncio.Transport, is_backed_up: Callable[[], bool]) -> None:
        self._transport = transport
        self._is_backed_up = is_backed_up
        self._soon = asyncio.get_running_loop().call_soon
        self._buffer = bytearray()
        self._is_closed = False
        self._is_lost = False

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._is_lost else len(self._buffer) + self._transport.get_write_buffer_size()

    def is_closing(self) -> bool:
        return self._is_closed or self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if not self.is_closing():
            if not self._buffer:
                self._soon(self.flush)
            self._buffer += data

    def write_chunk(self, data: bytes) -> None:
        """Write inside a chunked response, whose start and end both go through ASGI."""
        framed = b"%x\r\n%b\r\n" % (len(data), data)
        if self._buffer or len(framed) > _SLICE_BYTES:
            self.write(framed)
        elif not self._transport.is_closing():
            self._transport.write(framed)

    def flush(self) -> None:
        buffer, transport = self._buffer, self._transport
        while buffer and not (self._is_backed_up() or transport.is_closing()):
            data = bytes(buffer[:_SLICE_BYTES])
            del buffer[:_SLICE_BYTES]
            transport.write(data)
        if self._is_closed and not (buffer or transport.is_closing()):
            transport.close()

    def close(self) -> None:
        """Close once the buffer has been sent."""
        self._is_closed = True
        self.flush()

    def abort(self) -> None:
        self._transport.abort()

    def on_lost(self) -> None:
        self._is_lost = True
        self._buffer.clear()

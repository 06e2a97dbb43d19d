"""One link: length-prefixed messages on a stream socket, with a heartbeat."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Callable
from functools import reduce
from operator import or_

import msgspec

from kvferry.protocol.errors import PeerError
from kvferry.protocol.messages import Heartbeat, Hello, Message
from kvferry.rpc.auth import Secret
from kvferry.rpc.framing import frame, read_frame

_BEATS_PER_TIMEOUT = 5
_BURST_S = 0.005
_MAX_HELLO_BYTES = 64 << 10

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(reduce(or_, Message.__subclasses__())).decode


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout_s: float
    ) -> None:
        self.reader = reader
        self.write: Callable[[bytes], None] = writer.write
        self._writer = writer
        self._timeout_s = timeout_s
        self._silent_beats = 0

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing()

    async def open(
        self,
        ours: Hello,
        secret: Secret,
        *,
        is_caller: bool,
        tls: ssl.SSLContext | None = None,
        claim: Callable[[str], None] = lambda name: None,
    ) -> Hello:
        """Exchanges `Hello`s. Raises `PeerError` at a mismatch, and `OSError` at silence.

        A caller first learns whom it has reached, and `claim` may raise to leave it unnoticed.
        The challenge comes before TLS, whose failure wouldn't tell both ends that secrets differ.
        """
        try:
            async with asyncio.timeout(self._timeout_s):
                await secret.challenge(
                    self._write_raw, self.reader.readexactly, is_caller=is_caller
                )
                if tls:
                    await self._start_tls(tls, is_caller=is_caller)
                if not is_caller:
                    self.send(ours)
                hello = await read_frame(self.reader.readexactly, _MAX_HELLO_BYTES)
            # Only these fields are the same in every version's `Hello`.
            _, version, fingerprint, name, *_ = msgspec.msgpack.decode(hello, type=list)
        except EOFError:
            raise ConnectionResetError from None
        except (msgspec.DecodeError, ValueError):
            raise PeerError("The peer doesn't speak kvferry's protocol.") from None
        if is_caller:
            claim(name)
            self.send(ours)
        check_peer(ours, name, version, fingerprint)
        return msgspec.msgpack.decode(hello, type=Hello)

    def send(self, message: Message) -> None:
        """Never blocks. What a stalled peer leaves unread is bounded by the heartbeat's timeout."""
        if not self.is_closed:
            self.write(frame(_encode(message)))

    async def receive(self) -> Message:
        """Reads one message, before the heartbeat has begun."""
        async with asyncio.timeout(self._timeout_s):
            message: Message = _decode(await read_frame(self.reader.readexactly))
        return message

    async def messages(self) -> AsyncIterator[Message]:
        """Yields messages and keeps the heartbeat, until the link ends."""
        beating, busy_s = asyncio.create_task(self._beat()), 0.0
        try:
            while True:
                message = _decode(await read_frame(self.reader.readexactly))
                self._silent_beats = 0
                if not isinstance(message, Heartbeat):
                    began = time.monotonic()
                    yield message
                    busy_s += time.monotonic() - began
                if busy_s >= _BURST_S:
                    # Reading what is buffered never waits, so a burst would hold up the steps.
                    await asyncio.sleep(0)
                    busy_s = 0.0
        except (OSError, EOFError):
            return
        finally:
            beating.cancel()

    def close(self) -> None:
        self._writer.transport.abort()
        # The reader keeps its error, whose traceback holds this link and its TLS buffers. Only a
        # full garbage collection would free that cycle, and a quiet process may never have one.
        if error := self.reader.exception():
            error.__traceback__ = None

    async def _start_tls(self, context: ssl.SSLContext, *, is_caller: bool) -> None:
        """It makes a new reader, since the old one may hold bytes that a middleman has added."""
        if self.is_closed:
            raise ConnectionResetError
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader())
        try:
            transport = await asyncio.get_running_loop().start_tls(
                self._writer.transport, protocol, context, server_side=not is_caller
            )
        except ssl.SSLError as error:
            error.__traceback__ = None  # As in `close`.
            raise PeerError(
                f"The TLS handshake failed ({error.reason}). The peer runs a kvferry that doesn't "
                "encrypt, or something on the way alters the traffic."
            ) from None
        except OSError as error:
            error.__traceback__ = None
            raise ConnectionResetError from None
        if transport is None or self.is_closed:
            raise ConnectionResetError
        protocol.connection_made(transport)
        self.reader, self.write = reader, transport.write

    async def _write_raw(self, data: bytes) -> None:
        if not self.is_closed:
            self.write(data)

    async def _beat(self) -> None:
        # Beats are counted, not timed, so that a pause of our own isn't blamed on the peer.
        period_s = self._timeout_s / _BEATS_PER_TIMEOUT
        while self._silent_beats <= _BEATS_PER_TIMEOUT:
            self.send(Heartbeat())
            self._silent_beats += 1
            await asyncio.sleep(period_s)
        self.close()


def check_peer(ours: Hello, name: str, version: int, fingerprint: str) -> None:
    if version != ours.version:
        raise PeerError(
            f"{name} speaks protocol version {version}, and {ours.name} speaks {ours.version}. "
            "Run the same kvferry everywhere."
        )
    if fingerprint and ours.fingerprint and fingerprint != ours.fingerprint:
        raise PeerError(
            f"{name} has the model fingerprint {fingerprint}, and {ours.name} has "
            f"{ours.fingerprint}: their weights, config, dtype or block size differ."
        )

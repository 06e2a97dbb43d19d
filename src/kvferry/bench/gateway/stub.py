"""An upstream for the routers. It streams as a `sim` instance does: a chunk for each stream a step.

Its arguments are a port, `base_ms` and `sequence_ms`.
"""

import asyncio
import sys
import time
from typing import Any, NoReturn

import httptools
import msgspec
import uvloop

from kvferry.processes import follow_parent
from kvferry.rpc.addresses import LOOPBACK

_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_EMPTY_OBJECT = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


def _framed(event: bytes) -> bytes:
    data = b"data: %b\n\n" % event
    return b"%x\r\n%b\r\n" % (len(data), data)


_CHOICE = {"index": 0, "delta": {"content": " ferry"}, "logprobs": None, "finish_reason": None}
_HEAD = {"id": f"chatcmpl-{0:032}", "created": 10**9, "model": "m"}
_TOKEN = _framed(
    msgspec.json.encode(_HEAD | {"object": "chat.completion.chunk", "choices": [_CHOICE]})
)
_END = _framed(b"[DONE]") + b"0\r\n\r\n"


class _StubBatch:
    def __init__(self, base_ms: float, sequence_ms: float) -> None:
        self._base_s, self._sequence_s = base_ms / 1000, sequence_ms / 1000
        self._tokens_left: dict[asyncio.Transport, int] = {}
        self._needs_head: set[asyncio.Transport] = set()
        self._has_work = asyncio.Event()

    def add(self, transport: asyncio.Transport, tokens: int) -> None:
        self._tokens_left[transport] = tokens
        self._needs_head.add(transport)
        self._has_work.set()

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            due = time.monotonic()
            while streams := list(self._tokens_left):
                if step_s := self._base_s + self._sequence_s * len(streams):
                    due += step_s
                    await asyncio.sleep(due - time.monotonic())
                for transport in streams:
                    self._send_token(transport)

    def _send_token(self, transport: asyncio.Transport) -> None:
        left = self._tokens_left.pop(transport) - 1
        head = _STREAM_HEAD if transport in self._needs_head else b""
        self._needs_head.discard(transport)
        if not transport.is_closing():
            transport.write(head + _TOKEN + (b"" if left else _END))
            if left:
                self._tokens_left[transport] = left


class _StubConnection(asyncio.Protocol):
    def __init__(self, batch: _StubBatch) -> None:
        self._batch = batch
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # A router tries gRPC too.
            self._transport.close()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if not body:  # A router asks about health and models.
            self._transport.write(_EMPTY_OBJECT)
        else:
            fields = msgspec.json.decode(body)
            self._batch.add(
                self._transport, fields.get("max_tokens") or fields["max_completion_tokens"]
            )


async def _serve(port: str, base_ms: str, sequence_ms: str) -> None:
    batch, loop = _StubBatch(float(base_ms), float(sequence_ms)), asyncio.get_running_loop()
    async with await loop.create_server(
        lambda: _StubConnection(batch), LOOPBACK, int(port), backlog=4096
    ):
        await batch.run()


if __name__ == "__main__":
    follow_parent().close()
    uvloop.run(_serve(*sys.argv[1:]))

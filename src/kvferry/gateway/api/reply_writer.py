"""Sending a generation, whole or as a stream, for as long as its client is there.

The request's task sends the head and the end. Tokens go out from a callback: waking a task for
each would cost as much as all else that is done for it.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvferry.gateway.api.adapter import Adapter
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.gateway.memory_limiter import MemoryLimiter
from kvferry.gateway.output_processor import OutputProcessor
from kvferry.protocol.errors import Failure

_UNBUFFERED = (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_LONG_REPLY_BYTES = 1 << 20
"""A longer reply is built on a thread, since building it would stall the streams."""
_CLIENT_LEFT = Failure("cancelled", "The client left, or stopped reading.")


def stream_head(media_type: bytes) -> Message:
    headers = (b"content-type", media_type), *_UNBUFFERED
    return {"type": "http.response.start", "status": 200, "headers": headers}


class ReplyWriter(Response):
    def __init__(
        self,
        generation: Generation,
        adapter: Adapter[Any],
        memory: MemoryLimiter,
        keep_alive_s: float,
    ) -> None:
        self._memory = memory
        self._generation = generation
        self._adapter = adapter
        self._keep_alive_s = keep_alive_s
        self._consume: Callable[[], None] = self._wake if adapter.is_stream else self._gather
        self._woken = asyncio.Future[None]()
        self._written_at = 0.0
        self._blocked_since: float | None = None
        self._bug: Exception | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, self._connection = self._generation, HttpConnection.of(scope)
        self._memory.admit(generation)
        try:
            generation.start(self._on_update)
            self._connection.attach(self)
            # A stream's head waits for the first token, so that an early failure has its status.
            await self._wait(self._keep_alive_s if self._adapter.is_stream else None)
            if failure := generation.failure or generation.early_failure:
                error = self._adapter.own_error(ApiError.of(failure))
                await error.response(scope["path"])(scope, receive, send)
            elif self._adapter.is_stream:
                await self._send_stream(send)
            elif refusal := await self._before_end():
                raise refusal
            else:
                is_long = generation.output_bytes > _LONG_REPLY_BYTES
                whole = self._adapter.whole_reply
                response = JsonResponse(await asyncio.to_thread(whole) if is_long else whole())
                began = time.monotonic()
                await response(scope, receive, send)
                generation.processors[0].note_written(began, time.monotonic())
        finally:
            self._connection.attach(None)
            self._memory.release(generation)
            self._memory.charge_unsent(self._connection.writer)
            generation.end(generation.failure or generation.early_failure or _CLIENT_LEFT)
            del self._consume  # It refers to this reply.

    def on_writable(self) -> None:
        if self._blocked_since:
            self._generation.notify()

    def on_lost(self) -> None:
        self._generation.close(_CLIENT_LEFT)

    async def _before_end(self) -> ApiError | None:
        """All output is there, and the client has yet to see the end. An error takes its place."""
        return None

    async def _send_stream(self, send: Send) -> None:
        generation, adapter, connection = self._generation, self._adapter, self._connection
        await send(stream_head(adapter.stream_media_type))
        if opening := adapter.stream_start():
            connection.write_chunk(opening)
        self._write()
        self._consume = self._write
        if (processor := generation.only_processor) and processor.may_be_plain:
            self._consume = partial(self._write_until_plain, processor)
        while not generation.is_over:
            if (quiet_s := time.monotonic() - self._written_at) >= self._keep_alive_s:
                quiet_s = 0
                if not connection.is_backed_up:
                    connection.write_chunk(adapter.keep_alive)
            await self._wait(self._keep_alive_s - quiet_s)
        failure = generation.failure
        error = ApiError.of(failure) if failure else await self._before_end()
        last = adapter.stream_error(error) if error else adapter.stream_end()
        await send({"type": "http.response.body", "body": last})

    async def _wait(self, limit_s: float | None) -> None:
        timer = limit_s and asyncio.get_running_loop().call_later(limit_s, self._wake)
        self._woken = asyncio.Future[None]()
        try:
            await self._woken
        finally:
            if timer:
                timer.cancel()
        if self._bug:
            raise self._bug

    def _wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    def _on_update(self) -> None:
        try:
            self._consume()
        except Exception as error:  # noqa: BLE001 - The task raises it, and no other reply is hurt.
            self._bug = error
            self._wake()

    def _gather(self) -> None:
        self._adapter.gather(self._generation.read())
        if self._generation.is_over:
            self._wake()

    def _write(self) -> None:
        generation = self._generation
        if self._connection.is_backed_up:
            self._blocked_since = self._blocked_since or time.monotonic()
            return
        deltas = generation.read()
        if data := self._adapter.chunks(deltas):
            began, self._blocked_since = self._blocked_since or time.monotonic(), None
            self._connection.write_chunk(data)
            self._written_at = time.monotonic()
            generation.processors[deltas[0].index].note_written(began, self._written_at)
        if generation.is_over:
            self._wake()

    def _write_until_plain(self, processor: OutputProcessor) -> None:
        self._write()
        if processor.is_plain and (encode_text := self._adapter.text_encoder()):
            self._consume = partial(self._write_text, processor, encode_text)

    def _write_text(self, processor: OutputProcessor, encode_text: Callable[[str], bytes]) -> None:
        """The fast path for plain text. It writes what `_write` would."""
        if self._connection.is_backed_up or self._blocked_since:
            data = None
        elif (text := processor.read_text()) is not None:
            data = encode_text(text) if text else b""
        else:
            texts = processor.read_texts()
            data = None if texts is None else b"".join(map(encode_text, texts))
        if data is None:
            self._write()
        elif data:
            began = time.monotonic()
            self._connection.write_chunk(data)
            self._written_at = time.monotonic()
            processor.note_written(began, self._written_at)

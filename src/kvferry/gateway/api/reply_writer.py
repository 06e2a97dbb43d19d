"""Sending a completion, whole or as a stream, for as long as its client is there.

The request's task sends the head and the end. Tokens go out from a callback: waking a task for
each would cost as much as all else that is done for it.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry.gateway.api.replies import Format
from kvferry.gateway.completion import Completion
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.gateway.memory import HeldMemory
from kvferry.gateway.output_processor import OutputProcessor
from kvferry.protocol.errors import Failure

_UNBUFFERED = (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_LONG_REPLY_BYTES = 1 << 20
"""Putting so much together would hold up the streams."""
_CLIENT_LEFT = Failure("cancelled", "The client left, or stopped reading.")


class Reply(Response):
    def __init__(
        self, completion: Completion, format: Format, memory: HeldMemory, keep_alive_s: float
    ) -> None:
        self._memory = memory
        self._completion = completion
        self._format = format
        self._keep_alive_s = keep_alive_s
        self._take: Callable[[], None] = self._wake if format.is_stream else self._gather
        self._woken = asyncio.Future[None]()
        self._written_at = 0.0
        self._held_since: float | None = None
        self._bug: Exception | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        completion, self._connection = self._completion, HttpConnection.of(scope)
        self._memory.admit(completion)
        try:
            completion.start(self._on_news)
            self._connection.attach(self)
            # A stream's head waits for the first token, so that an early failure has its status.
            await self._wait(self._keep_alive_s if self._format.is_stream else None)
            if failure := completion.failure or completion.stillborn:
                await ApiError.of(failure).response()(scope, receive, send)
            elif self._format.is_stream:
                await self._send_stream(send)
            else:
                is_long = completion.output_bytes > _LONG_REPLY_BYTES
                whole = self._format.whole
                response = JsonResponse(await asyncio.to_thread(whole) if is_long else whole())
                began = time.monotonic()
                await response(scope, receive, send)
                completion.answers[0].note_written(began, time.monotonic())
        finally:
            self._connection.attach(None)
            self._memory.release(completion)
            completion.end(completion.failure or completion.stillborn or _CLIENT_LEFT)
            del self._take  # It refers to this reply.

    def on_writable(self) -> None:
        if self._held_since:
            self._completion.tell_again()

    def on_lost(self) -> None:
        self._completion.close(_CLIENT_LEFT)

    async def _send_stream(self, send: Send) -> None:
        completion, format, connection = self._completion, self._format, self._connection
        headers = (b"content-type", format.stream_type), *_UNBUFFERED
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening := format.opening():
            connection.write_chunk(opening)
        self._write()
        self._take = self._write
        if (
            (answer := completion.lone_answer)
            and answer.may_be_plain
            and (chunk_template := format.chunk_template())
        ):
            self._take = partial(self._write_text, answer, chunk_template)
        while not completion.is_over:
            if (quiet_s := time.monotonic() - self._written_at) >= self._keep_alive_s:
                quiet_s = 0
                if not connection.is_backed_up:
                    connection.write_chunk(format.keep_alive)
            await self._wait(self._keep_alive_s - quiet_s)
        failure = completion.failure
        last = format.broken(ApiError.of(failure)) if failure else format.closing()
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

    def _on_news(self) -> None:
        try:
            self._take()
        except Exception as error:  # noqa: BLE001 - The task raises it, and no other reply is hurt.
            self._bug = error
            self._wake()

    def _gather(self) -> None:
        self._format.gather(self._completion.read())
        if self._completion.is_over:
            self._wake()

    def _write(self) -> None:
        completion = self._completion
        if self._connection.is_backed_up:
            self._held_since = self._held_since or time.monotonic()
            return
        pieces = completion.read()
        if data := self._format.chunks(pieces):
            began, self._held_since = self._held_since or time.monotonic(), None
            self._connection.write_chunk(data)
            self._written_at = time.monotonic()
            completion.answers[pieces[0].index].note_written(began, self._written_at)
        if completion.is_over:
            self._wake()

    def _write_text(self, answer: OutputProcessor, chunk_template: bytes) -> None:
        """What `_write` would do, in half the time."""
        if (
            self._connection.is_backed_up
            or self._held_since
            or (text := answer.read_text()) is None
        ):
            self._write()
        elif text:
            began = time.monotonic()
            self._connection.write_chunk(chunk_template % encode(text))
            self._written_at = time.monotonic()
            answer.note_written(began, self._written_at)

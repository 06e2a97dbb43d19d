"""Sending a completion, whole or as a stream, for as long as its client is there."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry.gateway.answer import Piece
from kvferry.gateway.completion import Completion
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.formats import Format
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import Failure

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_CLIENT_LEFT = Failure("cancelled", "The client left, or stopped reading.")


class Reply(Response):
    def __init__(
        self, completion: Completion, format: Format, settings: GatewaySettings, *, stream: bool
    ) -> None:
        self._completion = completion
        self._format = format
        self._settings = settings
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            # Headers wait for the first token, so that an early failure gets its own status.
            pieces = await self._next_pieces()
            if self._stream and not self._completion.failure:
                with suppress(TimeoutError):
                    await self._send_stream(pieces, send)
            else:
                response, began = await self._whole(pieces), time.monotonic()
                await response(scope, receive, send)
                self._completion.note_written(pieces, began)
        finally:
            watcher.cancel()
            self._completion.close(self._completion.failure or _CLIENT_LEFT)
            self._completion.seal()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._completion.close(_CLIENT_LEFT)

    async def _next_pieces(self) -> list[Piece]:
        """Empty if the request failed, or it is time for a keep-alive."""
        if self._completion.has_news:
            await asyncio.sleep(0)
        else:
            self._completion.changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.keep_alive_s):
                    await self._completion.changed.wait()
        return self._completion.read()

    async def _whole(self, pieces: list[Piece]) -> Response:
        while not self._completion.is_finished:
            if failure := self._completion.failure:
                return ApiError.of(failure).response()
            pieces += await self._next_pieces()
        return JsonResponse(self._format.whole(pieces, self._completion.usage()))

    async def _send_stream(self, pieces: list[Piece], send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            began = time.monotonic()
            async with asyncio.timeout(self._settings.write_timeout_s):
                await send({"type": "http.response.body", "body": data, "more_body": more})
            self._completion.note_written(pieces, began)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunks = self._format.opening() + self._format.chunks(pieces)
        while not (self._completion.is_finished or self._completion.failure):
            if chunks or not pieces:
                await write(_events(chunks) or b": keep-alive\n\n")
            pieces = await self._next_pieces()
            chunks = self._format.chunks(pieces)
        if failure := self._completion.failure:
            chunks.append(ApiError.of(failure).body())
        else:
            chunks += self._format.closing(self._completion.usage())
        await write(_events(chunks) + b"data: [DONE]\n\n", more=False)


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

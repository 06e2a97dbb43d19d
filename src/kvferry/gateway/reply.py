"""Sending an answer, whole or as a stream, for as long as its client is there."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry.gateway.answer import Answer, Piece
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.formats import Format
from kvferry.gateway.gateway import Gateway, Ticket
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
        self,
        gateway: Gateway,
        ticket: Ticket,
        answer: Answer,
        format: Format,
        settings: GatewaySettings,
        *,
        stream: bool,
    ) -> None:
        self._gateway = gateway
        self._ticket = ticket
        self._id = ticket.ledger.request.id
        self._answer = answer
        self._format = format
        self._settings = settings
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            # Headers wait for the first token, so that an early failure gets its own status.
            pieces = await self._next_pieces()
            if self._stream and not self._answer.failure:
                with suppress(TimeoutError):
                    await self._send_stream(pieces, send)
            else:
                await (await self._whole(pieces))(scope, receive, send)
        finally:
            watcher.cancel()
            self._gateway.close(self._id, _CLIENT_LEFT)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gateway.close(self._id, _CLIENT_LEFT)

    async def _next_pieces(self) -> list[Piece]:
        """Empty if the request failed, or it is time for a keep-alive."""
        if self._answer.has_unread or self._ticket.ledger.end:
            await asyncio.sleep(0)
        else:
            self._ticket.changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.keep_alive_s):
                    await self._ticket.changed.wait()
        pieces = self._answer.read()
        if self._answer.finish:  # at a stop string, which only the gateway can see
            self._gateway.close(self._id, self._answer.finish)
        return pieces

    async def _whole(self, pieces: list[Piece]) -> Response:
        while not self._answer.finish:
            if failure := self._answer.failure:
                return ApiError.of(failure).response()
            pieces += await self._next_pieces()
        return JsonResponse(self._format.whole(pieces, self._answer.usage()))

    async def _send_stream(self, pieces: list[Piece], send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            async with asyncio.timeout(self._settings.write_timeout_s):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunks = self._format.opening() + self._format.chunks(pieces)
        while not (self._answer.finish or self._answer.failure):
            if chunks or not pieces:
                await write(_events(chunks) or b": keep-alive\n\n")
            pieces = await self._next_pieces()
            chunks = self._format.chunks(pieces)
        if failure := self._answer.failure:
            chunks.append(ApiError.of(failure).body())
        else:
            chunks += self._format.closing(self._answer.usage())
        await write(_events(chunks) + b"data: [DONE]\n\n", more=False)


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

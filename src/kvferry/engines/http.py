"""Talking to a model server. Every failure comes out as an `EngineError`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec

from kvferry.protocol.errors import BusyError, EngineError, RefusalError

_BUSY = (408, 429)
_JSON = {"Content-Type": "application/json"}
_OPTIONAL_S = 10.0
_NO_EVENT = (b"", b"[DONE]")
_NOT_IMPLEMENTED = 501
_MESSAGE_CHARACTERS = 400


class Http:
    def __init__(self, name: str, url: str, authorization: str | None, socket: str | None = None):
        self.name = name
        self._url = url
        tracing = aiohttp.TraceConfig()
        tracing.on_request_headers_sent.append(_on_sent)
        # A new connection each time, since one that was kept may be closing just then.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket, **options)
            if socket
            else aiohttp.TCPConnector(**options),
            headers={"Authorization": authorization} if authorization else {},
            timeout=aiohttp.ClientTimeout(total=None),
            trace_configs=[tracing],
        )

    async def close(self) -> None:
        await self._session.close()

    async def text(self, path: str, body: Any = None) -> str:
        """Raises `RefusalError` if the server answers, but not with what was asked for."""
        async with self._request(path, body) as response:
            return await response.text(errors="replace")

    async def optional(self, path: str, body: Any = None, *, wait_s: float = _OPTIONAL_S) -> str:
        """Empty if the route is missing, failing or slow."""
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(wait_s):
                return await self.text(path, body)
        return ""

    async def events(
        self,
        path: str,
        body: Any,
        when_sent: Callable[[], None] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Those of a stream of server-sent events, or of lines of JSON."""
        async with self._request(path, body, when_sent, headers) as response:
            rest, lead = b"", b"" if response.content_type == "application/x-ndjson" else b"data:"
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    payload = line.removeprefix(lead).strip()
                    if line.startswith(lead) and payload not in _NO_EVENT:
                        yield self._event(payload)

    def _event(self, payload: bytes) -> dict[str, Any]:
        try:
            event = msgspec.json.decode(payload, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise EngineError(f"{self.name} sent an event that isn't a JSON object.") from None
        if error := event.get("error") or event.get("error_info"):
            code = error.get("code") if isinstance(error, dict) else None
            raise self._error(code if isinstance(code, int) else 500, payload)
        return event

    @asynccontextmanager
    async def _request(
        self,
        path: str,
        body: Any,
        when_sent: Callable[[], None] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._url + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=None if body is None else {**_JSON, **(headers or {})},
                allow_redirects=False,
                trace_request_ctx={"when_sent": when_sent},
            ) as response:
                if response.status != 200:
                    raise self._error(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(f"{self.name} can't be reached: {error}") from None

    def _error(self, status: int, body: bytes) -> EngineError:
        is_final = 300 <= status < 500 or status == _NOT_IMPLEMENTED
        kind = BusyError if status in _BUSY else RefusalError if is_final else EngineError
        return kind(f"{self.name} answered {status}: {_message(body)}")


def as_object(text: str) -> dict[str, Any]:
    """Empty unless `text` is a JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        return {}


async def _on_sent(_session: object, context: SimpleNamespace, _parameters: object) -> None:
    if when_sent := context.trace_request_ctx["when_sent"]:
        when_sent()


def _message(body: bytes) -> str:
    """The words in an error's body, wherever this server keeps them."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    for key in ("error", "error_info", "detail", "message"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return " ".join(str(found).split())[:_MESSAGE_CHARACTERS]

"""The HTTP client with which commands and benchmarks talk to a server."""

import io
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

import aiohttp
import msgspec

from kvferry.protocol.errors import CommandError

_QUOTED_CHARACTERS = 300
_LONGEST_EVENT_BYTES = 1 << 24
"""A stream's first event may repeat the ids of a long prompt."""


class HttpStatusError(CommandError):
    """The server sent an error: as its reply, or, without a status, within a stream."""

    def __init__(self, status: int | None, body: bytes) -> None:
        quoted = body.decode(errors="replace")[:_QUOTED_CHARACTERS]
        super().__init__(f"HTTP {status}: {quoted}" if status else quoted)
        self.status = status
        self.message: str | None = None
        """The server's own words, if the error has OpenAI's form."""
        with suppress(*FAILURES):
            self.message = msgspec.json.decode(body)["error"]["message"]


BAD_REPLIES = (msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError)
"""What comes of reading a reply that has another form than expected."""
FAILURES = (HttpStatusError, aiohttp.ClientError, OSError, ValueError, *BAD_REPLIES)


class ApiClient:
    """It has no limit on connections or time, and uses no proxy, unless `options` say so."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        admin_key: str | None = None,
        *,
        keep_alive: bool = True,
        **options: Any,
    ) -> None:
        """`options` go to aiohttp with each request."""
        self.url = url
        self._api_key = api_key
        self._admin_key = admin_key
        self._options = options
        connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def request(
        self, path: str, body: Any = None, **options: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """GET without a body, and POST with one. A body that isn't bytes is sent as JSON."""
        key = self._admin_key if path.startswith("/admin/") else self._api_key
        options |= {"data": io.BytesIO(body)} if isinstance(body, bytes) else {"json": body}
        return self._session.request(
            "GET" if body is None else "POST",
            self.url + path,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            **self._options | options,
        )

    async def read(self, path: str, body: Any = None) -> bytes:
        async with self.request(path, body) as reply:
            await _check(reply)
            return await reply.read()

    async def call(self, path: str, body: Any = None) -> Any:
        return msgspec.json.decode(await self.read(path, body))

    async def stream(
        self, path: str, body: dict[str, Any], *, must_end_in_done: bool = True
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The chunks of a completion, from its server-sent events."""
        is_done = False
        async with self.request(path, body, read_bufsize=_LONGEST_EVENT_BYTES) as reply:
            await _check(reply)
            async for line in reply.content:
                data = line.removeprefix(b"data:").strip()
                is_done |= data == b"[DONE]"
                if data.startswith(b"{"):
                    chunk = msgspec.json.decode(data)
                    if chunk.get("error"):
                        raise HttpStatusError(None, data)
                    yield chunk
        if must_end_in_done and not is_done:
            raise HttpStatusError(None, b"The stream ended without [DONE].")


def describe(failure: Exception) -> str:
    return str(failure) or type(failure).__name__


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status >= 300:
        raise HttpStatusError(reply.status, await reply.read())

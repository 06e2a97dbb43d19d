"""Streamed chats, from clients that read them and from clients that don't."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import msgspec

from kvferry.protocol.addresses import split_address
from kvferry.protocol.errors import CommandError

MODEL_NAME = "m"

_ROUTE = "/v1/chat/completions"
_SMALL_WINDOW_BYTES = 2048
"""So that a stream that isn't read backs up into the server, and not into this machine's kernel."""


class Streamed(NamedTuple):
    sent_at: float
    first_token_at: float
    ended_at: float
    chunks: int


async def stream(http: aiohttp.ClientSession, url: str, tokens: int) -> Streamed:
    sent_at = time.perf_counter()
    try:
        async with http.post(url + _ROUTE, json=_chat(tokens)) as reply:
            first, first_token_at = await reply.content.readany(), time.perf_counter()
            data = first + await reply.content.read()
    except aiohttp.ClientError as error:
        raise CommandError(f"A stream from {url} broke: {error!r}") from None
    if not data.endswith(b"[DONE]\n\n") or b'data: {"error"' in data:
        raise CommandError(f"A stream from {url} failed: {reply.status} {data[-300:]!r}")
    return Streamed(sent_at, first_token_at, time.perf_counter(), data.count(b"data: {"))


async def first_token_s(http: aiohttp.ClientSession, url: str) -> float:
    streamed = await stream(http, url, 1)
    return streamed.first_token_at - streamed.sent_at


@asynccontextmanager
async def never_reading(url: str, count: int, tokens: int) -> AsyncIterator[None]:
    loop, address = asyncio.get_running_loop(), url.removeprefix("http://")
    body = msgspec.json.encode(_chat(tokens))
    head = f"POST {_ROUTE} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(count):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_WINDOW_BYTES)
            client.setblocking(False)
            await loop.sock_connect(client, split_address(address))
            await loop.sock_sendall(client, head.encode() + body)
        yield


def _chat(tokens: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Tell me about the ferry that crosses the sound."}]
    fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    return {"model": MODEL_NAME, "messages": messages} | fields

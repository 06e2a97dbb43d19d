"""Streamed requests, from clients that read them and from clients that don't.

No event is parsed, so that the clients leave the processors to the servers.
"""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp
import msgspec

from kvferry.cli.api_client import ApiClient
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import split_address

MODEL_NAME = "m"

_ROUTE = "/v1/chat/completions"
_QUESTION = [{"role": "user", "content": "Tell me about the ferry that crosses the sound."}]
_SMALL_WINDOW_BYTES = 2048
"""So that a stream that isn't read backs up into the server, and not into this machine's kernel."""


class StreamTimes(NamedTuple):
    sent_at: float
    first_token_at: float
    ended_at: float
    chunks: int


class Api(NamedTuple):
    route: str
    body: Callable[[int], dict[str, Any]]
    """A request for a stream of so many tokens."""
    chunk: bytes
    """What each chunk of text has once."""
    end: bytes
    """What only the last events of a stream that didn't fail have."""


def _chat(tokens: int) -> dict[str, Any]:
    fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    return {"model": MODEL_NAME, "messages": _QUESTION} | fields


def _response(tokens: int, *, store: bool) -> dict[str, Any]:
    fields = {"max_output_tokens": tokens, "ignore_eos": True, "stream": True, "store": store}
    return {"model": MODEL_NAME, "input": _QUESTION} | fields


CHAT = Api(_ROUTE, _chat, b"data: {", b"data: [DONE]\n\n")
_RESPONSES = Api(
    "/v1/responses",
    partial(_response, store=False),
    b"event: response.output_text.delta\n",
    b"event: response.incomplete\n",
)
APIS = {
    "chat": CHAT,
    "Responses": _RESPONSES,
    "Responses, stored": _RESPONSES._replace(body=partial(_response, store=True)),
    "Messages": Api("/v1/messages", _chat, b"event: content_block_delta\n", b"event: message_stop"),
}


async def stream(client: ApiClient, tokens: int, api: Api = CHAT) -> StreamTimes:
    sent_at = time.perf_counter()
    try:
        async with client.request(api.route, api.body(tokens)) as reply:
            first, first_token_at = await reply.content.readany(), time.perf_counter()
            data = first + await reply.content.read()
    except aiohttp.ClientError as error:
        raise CommandError(f"A stream from {client.url} broke: {error!r}") from None
    if api.end not in data or b'data: {"error"' in data:
        raise CommandError(f"A stream from {client.url} failed: {reply.status} {data[-300:]!r}")
    return StreamTimes(sent_at, first_token_at, time.perf_counter(), data.count(api.chunk))


async def first_token_s(client: ApiClient) -> float:
    streamed = await stream(client, 1)
    return streamed.first_token_at - streamed.sent_at


async def worst_gap_s(client: ApiClient, meanwhile: Awaitable[object]) -> float:
    """The longest time between two chunks of a stream, until `meanwhile` is done."""
    async with client.request(_ROUTE, _chat(100_000)) as reply:
        await reply.content.readany()
        times, work = [time.perf_counter()], asyncio.ensure_future(meanwhile)
        while not work.done() and await reply.content.readany():
            times.append(time.perf_counter())
        await work
    return max(later - earlier for earlier, later in pairwise(times))


def heavy_bodies() -> dict[str, bytes]:
    """The sim engine has no grammars, so a schema is compiled and then refused."""
    turn: dict[str, str] = {"role": "user", "content": "The ferry crosses the sound. "}
    fields = {f"field{n}": {"type": "string", "pattern": f"^{n}[a-z]+$"} for n in range(5000)}
    schema = {"type": "json_schema", "json_schema": {"schema": {"properties": fields}}}
    changes: dict[str, dict[str, Any]] = {
        "a prompt of 120,000 tokens": {"messages": [turn | {"content": turn["content"] * 20_000}]},
        "a chat of 10,000 turns": {"messages": [turn] * 10_000},
        "a body of 15 MB, refused": {"messages": [turn | {"content": turn["content"] * 520_000}]},
        "a schema of 5,000 patterns": {"response_format": schema},
    }
    return {name: msgspec.json.encode(_chat(1) | change) for name, change in changes.items()}


async def send(client: ApiClient, body: bytes) -> None:
    async with client.request(_ROUTE, body) as reply:
        if reply.status not in (200, 400):
            raise CommandError(f"A large request failed: {await reply.text()}")


@asynccontextmanager
async def never_reading(url: str, count: int, tokens: int) -> AsyncIterator[None]:
    request = raw_request(_ROUTE, url, _chat(tokens))
    with ExitStack() as stack:
        for _ in range(count):
            sock = stack.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_WINDOW_BYTES)
            await send_raw(sock, url, request)
        yield


def raw_request(route: str, url: str, body: dict[str, Any]) -> memoryview:
    data, host = msgspec.json.encode(body), url.removeprefix("http://")
    head = f"POST {route} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(data)}\r\n\r\n"
    return memoryview(head.encode() + data)


async def send_raw(sock: socket.socket, url: str, request: memoryview) -> None:
    sock.setblocking(False)
    loop = asyncio.get_running_loop()
    await loop.sock_connect(sock, split_address(url.removeprefix("http://")))
    await loop.sock_sendall(sock, request)

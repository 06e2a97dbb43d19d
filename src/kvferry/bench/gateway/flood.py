"""One client sends the largest requests as fast as it can, beside another client's work."""

import asyncio
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvferry.bench.gateway.clients import (
    MODEL_NAME,
    raw_request,
    send_raw,
    worst_gap_s,
)
from kvferry.bench.processes import peak_resident_bytes
from kvferry.bench.servers import RunningServer

_SENDERS = 32
_MOST_OPEN = 400
_PATIENCE_S = 0.5
"""After this long without a reply, a sender leaves its request open and sends the next."""


@dataclass(frozen=True)
class FloodResult:
    statuses: dict[int, int]
    worst_gap_ms: float
    slowest_small_request_ms: float
    peak_mb: float


def largest_bodies(context: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Near a limit each: the context, 16 MiB, 1,024 choices, 262,144 strings, 1 MiB of schema."""
    text, chat = "/v1/completions", "/v1/chat/completions"
    sentence, result = "The ferry crosses the sound. ", {"role": "tool", "content": "a" * 220}
    fields = {f"field{n}": {"type": "string", "description": "a" * 20} for n in range(14_000)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}

    full = [7] * (context - 16)

    def saying(content: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": content}]}

    return {
        "1,024 prompts of 4,000 ids": (text, {"prompt": [[300] * 4000] * 1024}),
        "16 MB of full contexts, as ids": (
            text,
            {"prompt": [full] * min(1024, 8_000_000 // context)},
        ),
        "1,024 prompts of text": (text, {"prompt": [sentence * 550] * 1024}),
        "a full context, 128 times": (chat, saying(sentence * (context // 7)) | {"n": 128}),
        "16 MB of control tokens": (chat, saying("<|im_end|>" * 1_600_000)),
        "16 MB of space": (chat, saying(" " * 16_000_000)),
        "65,000 tool messages": (chat, {"messages": [result] * 65_000}),
        "260,000 unknown fields": (chat, saying("a") | {f"{n:056}": 0 for n in range(260_000)}),
        "1 MB of tools": (chat, saying("a") | {"tools": [tool]}),
    }


async def flood(server: RunningServer, route: str, body: Any, duration_s: float) -> FloodResult:
    client = server.client
    request = raw_request(route, client.url, {"model": MODEL_NAME, "max_tokens": 16} | body)
    statuses, waits_s = Counter[int](), [0.0]
    open_requests: set[asyncio.Task[None]] = set()
    end = time.monotonic() + duration_s

    async def post() -> None:
        # A bare socket, as a client library would copy the body.
        with socket.socket() as sock, suppress(ConnectionError):
            await send_raw(sock, client.url, request)
            if head := (await asyncio.get_running_loop().sock_recv(sock, 100)).split():
                statuses[int(head[1])] += 1

    async def keep_sending() -> None:
        while time.monotonic() < end:
            if len(open_requests) >= _MOST_OPEN:
                await asyncio.sleep(_PATIENCE_S)
                continue
            open_requests.add(sent := asyncio.create_task(post()))
            sent.add_done_callback(open_requests.discard)
            await asyncio.wait([sent], timeout=_PATIENCE_S)

    async def keep_probing() -> None:
        while time.monotonic() < end:
            began = time.perf_counter()
            await client.call("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
            waits_s.append(time.perf_counter() - began)
            await asyncio.sleep(0.1)

    async def send_all() -> None:
        await asyncio.gather(*(keep_sending() for _ in range(_SENDERS)))

    def send_on_own_loop() -> None:
        """Sending megabytes on the loop that times the stream would show as the server's gaps."""
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(send_all())

    work = asyncio.gather(keep_probing(), asyncio.to_thread(send_on_own_loop))
    gap_s = await worst_gap_s(client, work)
    peak_mb = peak_resident_bytes(server.pid) / 1e6
    return FloodResult(dict(sorted(statuses.items())), gap_s * 1000, max(waits_s) * 1000, peak_mb)

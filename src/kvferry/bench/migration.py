"""What a migration costs its request and its neighbours, as clients of a live server see it."""

import asyncio
import json
import statistics
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

import httpx

from kvferry.protocol.errors import CommandError

SPARE_TOKENS = 128
"""The least that a context must leave for its answer."""
_USUAL_GAPS = 12
_NEIGHBOUR_TOKENS = 32
_SAME_MOMENT = 0.2
"""Tokens that arrive within this share of a step came from the same step."""


@dataclass(frozen=True)
class TimedMove:
    context_tokens: int
    gap_ms: float
    pause_ms: float
    extra_steps: float
    computed_tokens: float
    fetched_mb: float
    recompute_ms: float
    """The request's own time to its first token."""


@dataclass(frozen=True)
class Loss:
    """The steps by which a short request falls behind, from asking for a move until it is done."""

    context_tokens: int
    at_source: float
    at_destination: float


class _Stream:
    def __init__(self) -> None:
        self.id = ""
        self.began = time.perf_counter()
        self.times: list[float] = []
        self.why_over: str | None = None
        self.changed = asyncio.Event()

    async def more(self, tokens: int) -> None:
        wanted = len(self.times) + tokens
        while len(self.times) < wanted:
            if self.why_over:
                raise CommandError(self.why_over)
            self.changed.clear()
            await self.changed.wait()

    def usual_gap_s(self) -> float:
        return statistics.median(b - a for a, b in pairwise(self.times[-_USUAL_GAPS:]))

    def steps_lost(self, start: float, stop: float, end: float, gap_before_s: float) -> float:
        """A step that began after the mover's `stop` had the new batch, and counts against that."""
        changed_at, gap_after_s = stop + _SAME_MOMENT * gap_before_s, self.usual_gap_s()
        return sum(
            (b - a) / (gap_after_s if a > changed_at else gap_before_s) - 1
            for a, b in pairwise(self.times)
            if b > start and a < end - _SAME_MOMENT * gap_before_s
        )


class Mover:
    def __init__(self, api: httpx.AsyncClient, admin: httpx.AsyncClient, rounds: int) -> None:
        self._api = api
        self._admin = admin
        self._rounds = rounds
        self._random = Random(1)

    async def longest(self) -> int:
        return int((await self._api.get("/v1/models")).json()["data"][0]["max_model_len"])

    async def to_an_idle_instance(self, context: int) -> TimedMove:
        rows = []
        for _ in range(self._rounds):
            async with self._stream(context) as stream:
                await stream.more(_USUAL_GAPS)
                gap_ms = stream.usual_gap_s() * 1000
                moved = (await self._call(stream, "/migrate"))["attempts"][-1]
            pause_ms, first_ms = moved["pause_ms"], (stream.times[0] - stream.began) * 1000
            sizes = moved["computed_tokens"], moved["fetched_bytes"] / 1e6
            rows.append((gap_ms, pause_ms, pause_ms / gap_ms - 1, *sizes, first_ms))
        return TimedMove(context, *map(statistics.median, zip(*rows, strict=True)))

    async def between_neighbours(self, context: int) -> Loss:
        rows = [await self._losses(context) for _ in range(self._rounds)]
        return Loss(context, *map(statistics.median, zip(*rows, strict=True)))

    async def _losses(self, context: int) -> list[float]:
        async with (
            self._stream(context) as mover,
            self._stream(_NEIGHBOUR_TOKENS) as stays,
            self._stream(_NEIGHBOUR_TOKENS) as waits,
        ):
            source, neighbours = await self._home(mover), (stays, waits)
            if await self._home(stays) != source:
                await self._call(stays, "/migrate", to=source)
            if await self._home(waits) == source:
                await self._call(waits, "/migrate")
            destination = await self._home(waits)
            await asyncio.gather(*(stream.more(_USUAL_GAPS) for stream in neighbours))
            gaps, start = [stream.usual_gap_s() for stream in neighbours], time.perf_counter()
            moved = (await self._call(mover, "/migrate", to=destination))["attempts"][-1]
            await asyncio.gather(*(stream.more(_USUAL_GAPS + 1) for stream in neighbours))
        stop, end = mover.times[moved["first_index"] - 1 :][:2]
        return [
            s.steps_lost(start, stop, end, gap) for s, gap in zip(neighbours, gaps, strict=True)
        ]

    async def _home(self, stream: _Stream) -> str:
        return str((await self._call(stream))["instance"])

    async def _call(self, stream: _Stream, action: str = "", **body: str) -> Any:
        path = f"/admin/requests/{stream.id}{action}"
        response = await (self._admin.post(path, json=body) if action else self._admin.get(path))
        if response.is_error:
            raise CommandError(response.json()["error"]["message"])
        return response.json()

    @asynccontextmanager
    async def _stream(self, context: int) -> AsyncIterator[_Stream]:
        """A request that has its first token, and runs until the block ends."""
        body = {
            "prompt": self._random.choices(range(100), k=context),
            "max_tokens": await self.longest() - context,
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": uuid.uuid4().hex,
            "return_token_ids": True,
            "stream": True,
        }
        reading = asyncio.create_task(self._read(body, stream := _Stream()))
        try:
            await stream.more(1)
            yield stream
            await self._call(stream, "/cancel")
        finally:
            reading.cancel()

    async def _read(self, body: dict[str, Any], stream: _Stream) -> None:
        line = ""
        try:
            async with self._api.stream("POST", "/v1/completions", json=body) as response:
                async for line in response.aiter_lines():
                    if line.startswith('data: {"id"'):
                        stream.id = json.loads(line.removeprefix("data: "))["id"]
                        stream.times.append(time.perf_counter())
                        stream.changed.set()
        finally:
            stream.why_over = f"A request ended before it could be measured. {line}"
            stream.changed.set()

"""`kvferry bench migration`: what a migration costs its request and its neighbours."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import median
from typing import Any

from rich.console import RenderableType

from kvferry.bench.harness import OutputSettings, report
from kvferry.cli.api_client import FAILURES, ApiClient, describe
from kvferry.cli.own_cluster import with_own_cluster
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveInt
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import CommandError, UsageError

log = logging.getLogger(__name__)

_CONTEXTS = (256, 1024, 2048, 4096)
_CONTEXT_AMONG_NEIGHBOURS = 2000
_SPARE_TOKENS = 128
"""The least that a context must leave for its answer."""
_USUAL_GAPS = 12
_NEIGHBOUR_TOKENS = 32
_SAME_MOMENT = 0.2
"""Tokens that arrive within this share of a step came from the same step."""


@dataclass(frozen=True)
class MigrationRounds:
    rounds: PositiveInt = 5
    """Migrations at each size. The figures are their medians."""


@dataclass(frozen=True)
class BenchMigrationSettings(ServeSettings):
    benchmark: MigrationRounds
    output: OutputSettings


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
class NeighbourLoss:
    """The steps by which a short request falls behind, from asking for a move until it is done."""

    context_tokens: int
    at_source: float
    at_destination: float


def bench_migration(settings: BenchMigrationSettings) -> None:
    """Start a cluster, and time migrations of 256 to 4,096 tokens."""
    if settings.engine.lookahead_tokens:
        raise UsageError(
            "With --lookahead-tokens, a gap between tokens isn't a step. Leave it out."
        )

    async def measure(client: ApiClient) -> None:
        timer = _MigrationTimer(client, settings.benchmark.rounds)
        longest, moves = await timer.max_model_len() - _SPARE_TOKENS, []
        if not (contexts := [context for context in _CONTEXTS if context <= longest]):
            raise UsageError(f"The benchmark needs room for {_CONTEXTS[0] + _SPARE_TOKENS} tokens.")
        for context in contexts:
            log.info("Moving %d tokens", context)
            moves.append(await timer.to_an_idle_instance(context))
        log.info("Moving between neighbours")
        loss = await timer.between_neighbours(min(_CONTEXT_AMONG_NEIGHBOURS, longest // 2))
        report(settings.output.json, {"moves": moves, "neighbours": loss}, _text(moves, loss))

    with_own_cluster(settings, measure)


def _text(moves: list[TimedMove], loss: NeighbourLoss) -> Iterator[RenderableType]:
    headers = "context", "usual gap", "pause", "extra steps", "computed", "fetched", "recomputing"
    rows = [
        (
            *(m.context_tokens, f"{m.gap_ms:.0f} ms", f"{m.pause_ms:.0f} ms"),
            *(f"{m.extra_steps:.2f}", f"{m.computed_tokens:g}", f"{m.fetched_mb:.0f} MB"),
            f"{m.recompute_ms:,.0f} ms",
        )
        for m in moves
    ]
    yield table(headers, rows)
    yield (
        f"\nTo a move of {loss.context_tokens} tokens, a neighbour loses {loss.at_source:.2f} "
        f"steps at the source, and {loss.at_destination:.2f} at the destination."
    )
    yield "The targets are at most one extra step, and at most one step lost."


class _TimedStream:
    def __init__(self) -> None:
        self.id = ""
        self.began = time.perf_counter()
        self.times: list[float] = []
        self.is_over = False
        self.error = ""
        self.changed = asyncio.Event()

    async def record(self, chunks: AsyncIterator[dict[str, Any]]) -> None:
        try:
            async for chunk in chunks:
                self.id = chunk["id"]
                self.times.append(time.perf_counter())
                self.changed.set()
        except FAILURES as error:
            self.error = describe(error)
        finally:
            self.is_over = True
            self.changed.set()

    async def wait_for_more(self, tokens: int) -> None:
        wanted = len(self.times) + tokens
        while len(self.times) < wanted:
            if self.is_over:
                raise CommandError(f"A request ended before it could be measured. {self.error}")
            self.changed.clear()
            await self.changed.wait()

    def usual_gap_s(self) -> float:
        return median(b - a for a, b in pairwise(self.times[-_USUAL_GAPS:]))

    def steps_lost(self, start: float, stop: float, end: float, gap_before_s: float) -> float:
        """After the migrating request's `stop` the batch differs, and so does the usual gap."""
        changed_at, gap_after_s = stop + _SAME_MOMENT * gap_before_s, self.usual_gap_s()
        return sum(
            (b - a) / (gap_after_s if a > changed_at else gap_before_s) - 1
            for a, b in pairwise(self.times)
            if b > start and a < end - _SAME_MOMENT * gap_before_s
        )


class _MigrationTimer:
    def __init__(self, client: ApiClient, rounds: int) -> None:
        self._client = client
        self._rounds = rounds
        self._random = Random(1)

    async def max_model_len(self) -> int:
        return int((await self._client.call("/v1/models"))["data"][0]["max_model_len"])

    async def to_an_idle_instance(self, context: int) -> TimedMove:
        rows = []
        for _ in range(self._rounds):
            async with self._stream(context) as stream:
                await stream.wait_for_more(_USUAL_GAPS)
                gap_ms = stream.usual_gap_s() * 1000
                moved = (await self._call(stream, "/migrate"))["attempts"][-1]
            pause_ms, first_ms = moved["pause_ms"], (stream.times[0] - stream.began) * 1000
            sizes = moved["computed_tokens"], moved["fetched_bytes"] / 1e6
            rows.append((gap_ms, pause_ms, pause_ms / gap_ms - 1, *sizes, first_ms))
        return TimedMove(context, *map(median, zip(*rows, strict=True)))

    async def between_neighbours(self, context: int) -> NeighbourLoss:
        rows = [await self._losses(context) for _ in range(self._rounds)]
        return NeighbourLoss(context, *map(median, zip(*rows, strict=True)))

    async def _losses(self, context: int) -> list[float]:
        async with (
            self._stream(context) as migrating,
            self._stream(_NEIGHBOUR_TOKENS) as at_source,
            self._stream(_NEIGHBOUR_TOKENS) as at_destination,
        ):
            source, neighbours = await self._instance_of(migrating), (at_source, at_destination)
            if await self._instance_of(at_source) != source:
                await self._call(at_source, "/migrate", to=source)
            if await self._instance_of(at_destination) == source:
                await self._call(at_destination, "/migrate")
            destination = await self._instance_of(at_destination)
            await asyncio.gather(*(stream.wait_for_more(_USUAL_GAPS) for stream in neighbours))
            gaps, start = [stream.usual_gap_s() for stream in neighbours], time.perf_counter()
            moved = (await self._call(migrating, "/migrate", to=destination))["attempts"][-1]
            await asyncio.gather(*(stream.wait_for_more(_USUAL_GAPS + 1) for stream in neighbours))
        stop, end = migrating.times[moved["first_index"] - 1 :][:2]
        return [
            s.steps_lost(start, stop, end, gap) for s, gap in zip(neighbours, gaps, strict=True)
        ]

    async def _instance_of(self, stream: _TimedStream) -> str:
        return str((await self._call(stream))["instance"])

    async def _call(self, stream: _TimedStream, action: str = "", **body: str) -> Any:
        path = f"/admin/requests/{stream.id}{action}"
        return await self._client.call(path, body if action else None)

    @asynccontextmanager
    async def _stream(self, context: int) -> AsyncIterator[_TimedStream]:
        """A request that has its first token, and runs until the block ends."""
        body = {
            "prompt": self._random.choices(range(100), k=context),
            "max_tokens": await self.max_model_len() - context,
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": uuid.uuid4().hex,
            "return_token_ids": True,
            "stream": True,
        }
        stream = _TimedStream()
        reading = asyncio.create_task(stream.record(self._client.stream("/v1/completions", body)))
        try:
            await stream.wait_for_more(1)
            yield stream
            await self._call(stream, "/cancel")
        finally:
            reading.cancel()

"""The instance's end of its vLLM's connectors: whole pages, from and to every rank."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from kvferry.engines.stream_engine import EngineStats
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.cache.block_index import Location
from kvferry.kv.blocks import Blocks
from kvferry.protocol.block_hashes import BlockHash, fingerprint
from kvferry.protocol.errors import EngineError
from kvferry.rpc.framing import msgpack_frame, read_frame

Answer = TypeVar("Answer", bound=wire.Frame)

_BATCH_BYTES = 8 << 20
_GONE = "A process of vLLM's has ended."


class _Connection:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.calls = deque[asyncio.Future[wire.Frame | None]]()

    def send(self, frame: wire.Frame) -> None:
        if not self.writer.is_closing():
            self.writer.write(msgpack_frame(frame))

    async def call(self, frame: wire.Frame, expected: type[Answer]) -> Answer:
        if not self.writer.is_closing():
            self.calls.append(future := asyncio.Future[wire.Frame | None]())
            self.send(frame)
            if isinstance(answer := await future, expected):
                return answer
        raise EngineError(_GONE)

    def answer(self, frame: wire.Frame | None) -> None:
        if not (future := self.calls.popleft()).done():
            future.set_result(frame)


class Connectors:
    def __init__(self, on_event: Callable[[wire.ConnectorEvent], None]) -> None:
        self._on_event = on_event
        self._connections: dict[wire.Frame, _Connection] = {}

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _Connection(writer)
        with suppress(OSError, EOFError):
            while True:
                match frame := wire.decode(await read_frame(reader.readexactly)):
                    case wire.SchedulerHello() | wire.WorkerHello():
                        self._connections[frame] = connection
                    case wire.Offer() | wire.Scheduled() | wire.Listed():
                        self._on_event(frame)
                    case _:
                        connection.answer(frame)
        writer.close()
        while connection.calls:
            connection.answer(None)

    def settle(self) -> wire.SchedulerHello:
        """Works out a page's layout. Once vLLM serves, every connector has sent its hello."""
        hello = next((h for h in self._connections if isinstance(h, wire.SchedulerHello)), None)
        ranks = sorted((h for h in self._connections if isinstance(h, wire.WorkerHello)), key=_rank)
        if not hello or not ranks:
            raise EngineError("vLLM serves, but hasn't called its connector.")
        self._scheduler = self._connections[hello]
        self._workers = [self._connections[rank] for rank in ranks]
        self.ranks = len(ranks)
        self._replicas, self._shard_bytes = ranks[0].replicas, ranks[0].shard_bytes
        self._readers = self._workers[:: self._replicas]
        self.page_bytes = self._shard_bytes * len(self._readers)
        self.can_copy = {rank.shard_bytes for rank in ranks} == {self._shard_bytes} != {0}
        self.layout = fingerprint(hello.groups, ranks)
        self._batch = max(1, _BATCH_BYTES // max(1, self.page_bytes))
        return hello

    async def stats(self) -> EngineStats:
        if any(worker.writer.is_closing() for worker in self._workers):
            raise EngineError(_GONE)
        return (await self._scheduler.call(wire.Measure(), wire.Measured)).stats

    async def locate(self, hashes: list[BlockHash]) -> list[tuple[Location, int]]:
        return (await self._scheduler.call(wire.Locate(hashes), wire.Located)).places

    async def ask_workers(self, calls: list[wire.Frame], expected: type[Answer]) -> list[Answer]:
        """There is one call for each rank."""
        pairs = zip(self._workers, calls, strict=True)
        return await asyncio.gather(*(worker.call(call, expected) for worker, call in pairs))

    def tell_workers(self, frame: wire.Frame) -> None:
        for worker in self._workers:
            worker.send(frame)

    async def read(self, hashes: list[BlockHash]) -> list[memoryview]:
        """Reads the pages, up to the first that vLLM reused while it was being read."""
        if not (places := await self.locate(hashes)):
            return []
        read = wire.Read([location for location, _ in places])
        shards = await asyncio.gather(*(w.call(read, wire.ReadResult) for w in self._readers))
        now = await self.locate(hashes)
        blocks = []
        for before, after, *parts in zip(places, now, *(s.data for s in shards), strict=False):
            if before != after:
                break
            blocks.append(parts[0] if len(parts) == 1 else memoryview(b"".join(parts)))
        return blocks

    async def fill(self, locations: list[Location], arriving: Blocks) -> int:
        """Returns how many of them are written, or will be before a later message is read."""
        count, batch = 0, list[memoryview]()
        async for data in arriving:
            batch.append(data)
            if len(batch) == self._batch:
                count += await self._write(locations[count:], batch)
                batch = []
        return count + await self._write(locations[count:], batch)

    def finish(self, offer: wire.Offer, written: int) -> None:
        self.tell_workers(wire.Loaded(offer.request, offer.locations[written:]))

    async def stage(self, tag: int, start: int, end: int, pages: list[memoryview]) -> None:
        """Once this returns, the request with that tag can start from them."""
        calls = [(w, wire.StageTail(tag, start, end, shards)) for w, shards in self._shards(pages)]
        calls.append((self._scheduler, wire.StageTail(tag, start, end)))
        await asyncio.gather(*(connection.call(call, wire.Staged) for connection, call in calls))

    def unstage(self, tag: int) -> None:
        self._scheduler.send(wire.Unstage(tag))

    def list_tail(self, tag: int, tokens: int) -> None:
        self._scheduler.send(wire.ListTail(tag, tokens))

    async def _write(self, locations: list[Location], batch: list[memoryview]) -> int:
        for worker, shards in self._shards(batch) if batch else ():
            worker.send(wire.Write(locations[: len(batch)], shards))
            try:
                await worker.writer.drain()
            except (OSError, RuntimeError):
                raise EngineError(_GONE) from None
        return len(batch)

    def _shards(self, pages: list[memoryview]) -> Iterator[tuple[_Connection, list[memoryview]]]:
        for rank, worker in enumerate(self._workers):
            start = rank // self._replicas * self._shard_bytes
            yield worker, [page[start : start + self._shard_bytes] for page in pages]


def _rank(hello: wire.WorkerHello) -> int:
    return hello.rank

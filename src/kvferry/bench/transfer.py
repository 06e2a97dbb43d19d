"""Timing a backend between the block pools of two processes, in turns with its limit."""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import uvloop

from kvferry.bench.transfer_limits import LIMITS
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.kv.transfer.shared_memory import allocate
from kvferry.launcher.ray.cluster import ray_cluster
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.auth import Secret

MB = 1 << 20
TARGET = 0.8


@dataclass(frozen=True)
class Setup:
    transfer: TransferSettings
    secret: Secret
    block_bytes: int
    blocks: int


@dataclass(frozen=True)
class Speed:
    backend: str
    megabytes: int
    gb_per_s: float
    limit: str
    limit_gb_per_s: float
    share: float
    """The median of the rounds' ratios."""


class Peer:
    """A pool in which the key of a block is its number, and so are its bytes."""

    def __init__(self, setup: Setup) -> None:
        pool = np.frombuffer(allocate(setup.blocks * setup.block_bytes, shared=True), np.uint8)
        self.blocks = pool.reshape(setup.blocks, -1)
        self.blocks[:] = np.arange(setup.blocks).astype(np.uint8)[:, None]
        self.transfer = KVTransfer(
            TransferContext(
                LOOPBACK, setup.secret, setup.transfer, setup.block_bytes, self._pin_blocks
            )
        )
        self.limit = LIMITS[setup.transfer.migration_backend](pool)
        self._open = AsyncExitStack()

    async def offer(self) -> tuple[str, Any]:
        return await self._open.enter_async_context(
            self.transfer.listen()
        ), await self.limit.offer()

    async def part(self, start: int, end: int) -> np.ndarray:
        return self.limit.pool[start:end]

    @asynccontextmanager
    async def _pin_blocks(self, hashes: list[BlockHash]) -> AsyncIterator[list[memoryview]]:
        yield [self.blocks[int.from_bytes(key)].data for key in hashes]


def time_backend(setup: Setup, sizes_mb: list[int], rounds: int) -> list[Speed]:
    async def run() -> list[Speed]:
        is_ray = setup.transfer.migration_backend == "rayrpc"
        async with (_actor if is_ray else _child)(setup) as (source, address):
            reader = _TimedReader(setup, source)
            await reader.prepare(address)
            return [await reader.compare(megabytes, rounds) for megabytes in sizes_mb]

    return uvloop.run(run())


class _TimedReader(Peer):
    def __init__(self, setup: Setup, source: str) -> None:
        super().__init__(setup)
        self._setup = setup
        self._source = source
        self._random = random.Random(0)

    async def prepare(self, address: Any) -> None:
        self._copy = await self.limit.copier(address)

    async def compare(self, megabytes: int, rounds: int) -> Speed:
        """Each turn goes through the whole pool, so that neither finds its bytes in a cache."""
        setup, count = self._setup, max(1, megabytes * MB // self._setup.block_bytes)
        size, firsts = count * setup.block_bytes, range(0, setup.blocks - count + 1, count)
        ours, theirs = [], []
        for _ in range(rounds + 1):  # The first makes connections.
            theirs.append(
                statistics.median(
                    [
                        await _timed(self._copy(at := n * setup.block_bytes, at + size))
                        for n in firsts
                    ]
                )
            )
            sources, targets = (
                self._random.sample(range(setup.blocks), setup.blocks) for _ in "st"
            )
            parts = [(sources[n : n + count], targets[n : n + count]) for n in firsts]
            ours.append(statistics.median([await _timed(self._fetch(*part)) for part in parts]))
            for part in parts:
                self._check(*part)
        ours, theirs = ours[1:], theirs[1:]
        return Speed(
            setup.transfer.migration_backend,
            megabytes,
            size / statistics.median(ours) / 1e9,
            self.limit.name,
            size / statistics.median(theirs) / 1e9,
            statistics.median(limit_s / own_s for own_s, limit_s in zip(ours, theirs, strict=True)),
        )

    async def _fetch(self, sources: list[int], targets: list[int]) -> None:
        hashes, into = [n.to_bytes(24) for n in sources], [self.blocks[n].data for n in targets]
        async for _ in self.transfer.fetch(self._source, hashes, into):
            pass

    def _check(self, sources: list[int], targets: list[int]) -> None:
        if (self.blocks[targets, -1] != np.array(sources).astype(np.uint8)).any():
            raise CommandError(f"{self._setup.transfer.migration_backend} delivered wrong bytes.")


async def _timed(work: Awaitable[None]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


@asynccontextmanager
async def _child(setup: Setup) -> AsyncIterator[tuple[str, Any]]:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=_pin_blocks, args=(setup, theirs))
    child.start()
    theirs.close()
    try:
        yield await asyncio.to_thread(ours.recv)
    finally:
        child.kill()
        child.join()


def _pin_blocks(setup: Setup, parent: Connection) -> None:
    async def run() -> None:
        parent.send(await (peer := Peer(setup)).offer())
        await asyncio.to_thread(parent.poll, None)
        del peer

    uvloop.run(run())


@asynccontextmanager
async def _actor(setup: Setup) -> AsyncIterator[tuple[str, Any]]:
    with ray_cluster(None):
        import ray

        from kvferry.kv.transfer.rayrpc import BlockServer

        kind = type("LendingPeer", (Peer, BlockServer), {})
        actor: Any = ray.remote(kind).options(name="lender", num_cpus=0).remote(setup)
        yield await actor.offer.remote()

"""`kvferry bench transfer`: each backend between two processes, in turns with its limit."""

import asyncio
import logging
import pickle
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Annotated, Any, Literal

import numpy as np
import uvloop
from msgspec import Meta

from kvferry.bench.harness import OutputSettings, medians, report, take_turns, timed
from kvferry.bench.transfer_limits import LIMITS
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.config.values import Value
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.kv.transfer.registry import check_backend
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.kv.transfer.shared_memory import allocate
from kvferry.launcher.ray.cluster import ray_cluster
from kvferry.processes import follow_parent, start_module
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.auth import Secret

log = logging.getLogger(__name__)

_Megabytes = Annotated[int, Meta(gt=0, le=4096)]
MB = 1 << 20
TARGET = 0.8
ENCRYPTED_TARGET = 0.7
_LEAST_POOL_MB = 256
_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class CopySettings:
    backends: Text | None = None
    """Backends, with commas between them. By default all that are installed, but for nccl."""

    sizes_mb: Text = "8,64,256"
    """The sizes of a copy, with commas between them."""

    block_kb: Annotated[int, Meta(ge=4, le=65536)] = 1024
    """The size of a block."""

    kvtransfer_protocol: Literal["tcp", "rdma"] = "tcp"
    """As for serve."""

    rounds: PositiveInt = 5
    """Turns for a backend and its limit, at each size. The figures are their medians."""


@dataclass(frozen=True)
class BenchTransferSettings:
    benchmark: CopySettings
    output: OutputSettings


@dataclass(frozen=True)
class TransferSetup:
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
    target: float = TARGET


def bench_transfer(settings: BenchTransferSettings) -> None:
    """Copy blocks between two processes with each backend, beside what its library can do."""
    own = settings.benchmark
    sizes = [Value(n.strip(), "--sizes-mb").parse(_Megabytes) for n in own.sizes_mb.split(",")]
    names = (own.backends or ",".join(LIMITS)).split(",")
    one_with_a_limit: Any = Literal[tuple(LIMITS)]
    block_bytes, speeds = own.block_kb << 10, []
    for name in [Value(name.strip(), "--backends").parse(one_with_a_limit) for name in names]:
        transfer = TransferSettings(
            name, own.kvtransfer_protocol, transfer_timeout_s=_TIMEOUT_S, encrypt_kv_transfer=False
        )
        try:
            check_backend(name, transfer, "cpu")
        except UsageError as error:
            if own.backends:
                raise
            log.warning("Left out: %s", error)
            continue
        log.info("Timing %s", name)
        blocks = max(_LEAST_POOL_MB, *sizes) * MB // block_bytes
        setup = TransferSetup(transfer, Secret(), block_bytes, blocks)
        speeds += uvloop.run(_time_backend(setup, sizes, own.rounds))
    rows = [
        (
            *(s.backend, s.megabytes, f"{s.gb_per_s:.2f}", s.limit, f"{s.limit_gb_per_s:.2f}"),
            f"{s.share:.0%}" + ", missed" * (s.share < s.target),
        )
        for s in speeds
    ]
    headers = "backend", "MB", "GB/s", "limit", "GB/s", "share"
    targets = f"The target is {TARGET:.0%} of the limit, and {ENCRYPTED_TARGET:.0%} for encryption."
    report(settings.output.json, {"speeds": speeds}, (table(headers, rows), f"\n{targets}"))


class Peer:
    """A block pool in which a block's hash is its number, and so is each of its bytes."""

    def __init__(self, setup: TransferSetup) -> None:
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
        address = await self._open.enter_async_context(self.transfer.listen())
        return address, await self.limit.offer()

    async def part(self, start: int, end: int) -> np.ndarray:
        return self.limit.pool[start:end]

    @asynccontextmanager
    async def _pin_blocks(self, hashes: list[BlockHash]) -> AsyncIterator[list[memoryview]]:
        yield [self.blocks[int.from_bytes(block_hash)].data for block_hash in hashes]


async def _time_backend(setup: TransferSetup, sizes_mb: list[int], rounds: int) -> list[Speed]:
    is_ray = setup.transfer.migration_backend == "rayrpc"
    async with (_source_actor if is_ray else _source_process)(setup) as (source, address):
        reader = _TimedReader(setup, source)
        await reader.prepare(address)
        return [speed for size in sizes_mb for speed in await reader.compare(size, rounds)]


class _TimedReader(Peer):
    def __init__(self, setup: TransferSetup, source: str) -> None:
        super().__init__(setup)
        self._setup = setup
        self._source = source
        self._random = random.Random(0)
        self._transfers = {"backend": self.transfer}
        if setup.transfer.migration_backend == "tcp":  # One end is enough to ask for encryption.
            settings = replace(setup.transfer, encrypt_kv_transfer=True)
            context = replace(self.transfer.context, settings=settings)
            self._transfers["encrypted"] = KVTransfer(context)

    async def prepare(self, address: Any) -> None:
        self._copy = await self.limit.copier(address)

    async def compare(self, megabytes: int, rounds: int) -> list[Speed]:
        """Each turn goes through the whole pool, so that neither finds its bytes in a cache."""
        setup, count = self._setup, max(1, megabytes * MB // self._setup.block_bytes)
        size, firsts = count * setup.block_bytes, range(0, setup.blocks - count + 1, count)

        async def limit_s() -> float:
            starts = [n * setup.block_bytes for n in firsts]
            return median([await timed(self._copy(start, start + size)) for start in starts])

        async def backend_s(transfer: KVTransfer) -> float:
            sources = self._random.sample(range(setup.blocks), setup.blocks)
            targets = self._random.sample(range(setup.blocks), setup.blocks)
            parts = [(sources[n : n + count], targets[n : n + count]) for n in firsts]
            seconds = median([await timed(self._fetch(transfer, *part)) for part in parts])
            for part in parts:
                self._check(*part)
            return seconds

        turns: dict[str, Callable[[], Awaitable[float]]] = {"limit": limit_s} | {
            name: partial(backend_s, transfer) for name, transfer in self._transfers.items()
        }
        # The first round makes the connections, and isn't counted.
        _, *times = await take_turns(turns, lambda turn: turn(), rounds + 1, alternate=False)
        rates = {name: size / seconds / 1e9 for name, seconds in medians(times, turns).items()}

        def speed(label: str, turn: str, limit_label: str, limit: str, target: float) -> Speed:
            share = median(one[limit] / one[turn] for one in times)
            return Speed(label, megabytes, rates[turn], limit_label, rates[limit], share, target)

        backend = setup.transfer.migration_backend
        speeds = [speed(backend, "backend", self.limit.name, "limit", TARGET)]
        if "encrypted" in turns:
            speeds += [speed("tcp, encrypted", "encrypted", "tcp", "backend", ENCRYPTED_TARGET)]
        return speeds

    async def _fetch(self, transfer: KVTransfer, sources: list[int], targets: list[int]) -> None:
        hashes, into = [n.to_bytes(24) for n in sources], [self.blocks[n].data for n in targets]
        async for _ in transfer.fetch(self._source, hashes, into):
            pass

    def _check(self, sources: list[int], targets: list[int]) -> None:
        if (self.blocks[targets, -1] != np.array(sources).astype(np.uint8)).any():
            raise CommandError(f"{self._setup.transfer.migration_backend} delivered wrong bytes.")


@asynccontextmanager
async def _source_process(setup: TransferSetup) -> AsyncIterator[tuple[str, Any]]:
    child = start_module(__name__)
    try:
        child.socket.sendall(pickle.dumps(setup))
        yield await asyncio.to_thread(pickle.load, child.socket.makefile("rb"))
    finally:
        await child.stop()


@asynccontextmanager
async def _source_actor(setup: TransferSetup) -> AsyncIterator[tuple[str, Any]]:
    with ray_cluster(None):
        import ray

        from kvferry.kv.transfer.rayrpc import BlockServer

        kind = type("SourcePeer", (Peer, BlockServer), {})
        actor: Any = ray.remote(kind).options(name="source", num_cpus=0).remote(setup)
        yield await actor.offer.remote()


async def _source_main() -> None:
    parent = follow_parent()
    peer = Peer(pickle.load(parent.makefile("rb")))
    parent.sendall(pickle.dumps(await peer.offer()))
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_source_main())

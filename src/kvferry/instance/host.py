"""Hosts `InstanceCore` on an event loop that never waits for the engine.

So heartbeats, `Stop` and reads of blocks are all answered while the engine is mid-step.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvferry.instance.actions import AbortFetch, SaveToStore
from kvferry.instance.config import InstanceConfig
from kvferry.instance.core import InstanceCore
from kvferry.instance.store_policy import StorePolicy
from kvferry.kv.blocks import Blocks
from kvferry.kv.copy_log import CopyLog, digest_blocks
from kvferry.kv.store.client import StoreClient
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError
from kvferry.protocol.events import Report
from kvferry.protocol.follower import Follower
from kvferry.protocol.types import InstanceInfo
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.port import Port
from kvferry.rpc.transport import Transport

log = logging.getLogger(__name__)

_STORE_WAIT_S = 10.0


class InstanceHost(ABC):
    def __init__(
        self, config: InstanceConfig, core: InstanceCore, report: Report, port: Port | None
    ) -> None:
        rpc = config.rpc
        self._port = port
        self._report = report
        self._config = config
        self._role = core
        self.capacity = core.capacity
        self.peers_lost = asyncio.Event()
        """It can take no more steps, for `lack` of the rest of its unit."""
        self.peers_lost_reason = ""
        size = self.capacity.block_bytes
        self._transfer = KVTransfer(
            TransferContext(
                rpc.host or LOOPBACK,
                rpc.secret,
                config.transfer,
                size,
                self._pin_blocks,
                next(iter(config.assignment.devices), "cpu"),
                port,
            )
        )
        self.copy_log = CopyLog()
        self.store: StoreClient | None = None
        if config.store.kv_store and self.capacity.moves_blocks:
            self.store = StoreClient(config.store, rpc.id, size, self._pin_bytes, report)
            core.store_policy = StorePolicy(rpc.id, self.capacity, core.meter, report)
        elif config.store.kv_store:
            log.warning("The KV store isn't used, as this model's KV can't move.")
        self.transport = Transport(
            rpc.hello,
            core,
            self._on_action,
            rpc.links,
            rpc.secret,
            Follower(core, is_instance=True),
        )
        self._tasks = asyncio.TaskGroup()
        self._aborts: dict[int, asyncio.Event] = {}
        self._broken: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return not self._role.sequences

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Until something fails. An instance doesn't recover; it is replaced."""
        async with self._tasks, self._serving_blocks() as source:
            info = InstanceInfo(self.capacity, source, self._config.unit, self._config.pool)
            self.transport.hello = replace(self.transport.hello, instance=info)
            if self.store:
                self._tasks.create_task(self.store.session.run())
                self._tasks.create_task(self.store.write_behind())
                with suppress(TimeoutError):  # The first requests should find it.
                    await asyncio.wait_for(self.store.session.has_tried.wait(), _STORE_WAIT_S)
            rpc = self._config.rpc
            async with self.transport.listen(self._port or rpc.listen_address(), rpc.id):
                self._tasks.create_task(self._watch_engine())
                self._tasks.create_task(self.transport.keep_time())
                yield

    async def digest_blocks(self, hashes: list[BlockHash]) -> list[bytes | None]:
        return await digest_blocks(self._pin_bytes, hashes)

    def _serving_blocks(self) -> AbstractAsyncContextManager[str]:
        """Yields the source that peers fetch from."""
        return self._transfer.listen()

    @abstractmethod
    def _pin_blocks(
        self, hashes: list[BlockHash]
    ) -> AbstractAsyncContextManager[list[memoryview]]: ...

    def _pin_bytes(self, hashes: list[BlockHash]) -> AbstractAsyncContextManager[list[memoryview]]:
        """In host memory, whatever the backend could take."""
        return self._pin_blocks(hashes)

    @abstractmethod
    def _perform(self, action: Action) -> None: ...

    @abstractmethod
    async def _watch_engine(self) -> None:
        """Raise when the engine is gone or stuck."""

    def _on_action(self, action: Action) -> None:
        if isinstance(action, AbortFetch):
            self._aborts.setdefault(action.attempt, asyncio.Event()).set()
        elif isinstance(action, SaveToStore) and self.store:
            self.store.keep(action.hashes)
        else:
            self._perform(action)

    async def _copy(self, attempt: int, work: Coroutine[Any, Any, None]) -> bool:
        """Run a fetch's work unless it is aborted. Returns whether it failed."""
        copy = asyncio.create_task(work)
        abort = asyncio.create_task(self._aborts.setdefault(attempt, asyncio.Event()).wait())
        await asyncio.wait([copy, abort], return_when=asyncio.FIRST_COMPLETED)
        copy.cancel()
        abort.cancel()
        await asyncio.wait([copy])  # Only now can it write no more.
        del self._aborts[attempt]
        broke = attempt in self._broken
        self._broken.discard(attempt)
        return copy.cancelled() or copy.result() or broke

    async def _find(
        self, attempt: int, hashes: list[BlockHash]
    ) -> tuple[int, Callable[[list[BlockHash]], Blocks]]:
        """How many of them the store has, and how to read them. If it is down, the fetch fails."""
        store, store_policy = self.store, self._role.store_policy
        assert store
        assert store_policy
        deadline = store.deadline(store_policy.compute_s(len(hashes)))
        count = await store.find(hashes, deadline)
        if not store.session.is_up:
            self._broken.add(attempt)
        return count, partial(store.load, deadline=deadline)

    async def _read(
        self,
        attempt: int,
        source: str,
        hashes: list[BlockHash],
        into: list[memoryview] | None = None,
    ) -> Blocks:
        """The blocks that `source` has. If the copy breaks, this ends, and the fetch fails."""
        self._role.note_backend(attempt, backend := self._transfer.backend_for(source))
        try:
            with self.copy_log.copying(hashes) as arrived:
                async with aclosing(self._transfer.fetch(source, hashes, into)) as blocks:
                    async for data in blocks:
                        arrived()
                        yield data
        except OSError as error:
            log.warning("A copy through %s broke: %r", backend or "no backend", error)
            self._broken.add(attempt)

    def _stuck(self) -> EngineError:
        limit_s = self._config.instance.step_timeout_s
        return EngineError(f"The engine finished no step in {limit_s:g} s (--step-timeout-s).")

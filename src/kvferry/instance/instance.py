"""Hosts `Residents` on an event loop that never waits for the engine.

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

from kvferry.instance.settings import Post
from kvferry.leases.actions import AbortFetch, Keep
from kvferry.leases.residents import Residents
from kvferry.leases.storing import Storing
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import EngineError
from kvferry.protocol.keys import Key
from kvferry.protocol.messages import VERSION, Hello
from kvferry.protocol.roles import Action
from kvferry.protocol.streams import Blocks
from kvferry.protocol.terms import InstanceInfo
from kvferry.stores.shelf import Shelf
from kvferry.transfer.backend import Site
from kvferry.transfer.courier import Courier

log = logging.getLogger(__name__)

_STORE_WAIT_S = 10.0


class Instance(ABC):
    def __init__(self, post: Post, residents: Residents) -> None:
        self._post = post
        self._role = residents
        self.capacity = residents.capacity
        self.stranded = asyncio.Event()
        """It can take no more steps, for `lack` of the rest of its unit."""
        self.lack = ""
        size = self.capacity.block_bytes
        self._courier = Courier(
            Site(post.host, post.secret, post.transfer, size, self._lend, post.device)
        )
        self.shelf: Shelf | None = None
        if post.store.kv_store and self.capacity.moves_blocks:
            self.shelf = Shelf(post.store, post.id, size, self._lend_bytes, post.report)
            residents.storing = Storing(post.id, self.capacity, post.report)
        elif post.store.kv_store:
            log.warning("The KV store isn't used, as this model's KV can't move.")
        hello = Hello(VERSION, post.fingerprint, post.id)
        self.board = Switchboard(hello, residents, self._on_action, post.links, post.secret)
        self._tasks = asyncio.TaskGroup()
        self._aborts: dict[int, asyncio.Event] = {}
        self._broken: set[int] = set()

    @asynccontextmanager
    async def serving(self, where: str) -> AsyncIterator[None]:
        """Until something fails. An instance doesn't recover; it is replaced."""
        async with self._tasks, self._courier.listen() as source:
            info = InstanceInfo(self.capacity, source, self._post.unit)
            self.board.hello = replace(self.board.hello, instance=info)
            if self.shelf:
                self._tasks.create_task(self.shelf.session.run())
                self._tasks.create_task(self.shelf.write_behind())
                with suppress(TimeoutError):  # The first requests should find it.
                    await asyncio.wait_for(self.shelf.session.has_tried.wait(), _STORE_WAIT_S)
            async with self.board.listen(where):
                self._tasks.create_task(self._watch_engine())
                self._tasks.create_task(self.board.keep_time())
                yield

    @abstractmethod
    def _lend(self, keys: list[Key]) -> AbstractAsyncContextManager[list[memoryview]]: ...

    def _lend_bytes(self, keys: list[Key]) -> AbstractAsyncContextManager[list[memoryview]]:
        """In host memory, whatever the backend could take."""
        return self._lend(keys)

    @abstractmethod
    def _perform(self, action: Action) -> None: ...

    @abstractmethod
    async def _watch_engine(self) -> None:
        """Raise when the engine is gone or stuck."""

    def _on_action(self, action: Action) -> None:
        if isinstance(action, AbortFetch):
            self._aborts.setdefault(action.attempt, asyncio.Event()).set()
        elif isinstance(action, Keep) and self.shelf:
            self.shelf.keep(action.keys)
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
        self, attempt: int, keys: list[Key]
    ) -> tuple[int, Callable[[list[Key]], Blocks]]:
        """How many of them the store has, and how to read them. If it is down, the fetch fails."""
        shelf, storing = self.shelf, self._role.storing
        assert shelf
        assert storing
        deadline = shelf.deadline(storing.compute_s(len(keys)))
        count = await shelf.find(keys, deadline)
        if not shelf.session.is_up:
            self._broken.add(attempt)
        return count, partial(shelf.load, deadline=deadline)

    async def _read(
        self, attempt: int, source: str, keys: list[Key], into: list[memoryview] | None = None
    ) -> Blocks:
        """What `source` lends. If the copy breaks, this just ends, and the fetch has failed."""
        self._role.note_backend(attempt, backend := self._courier.backend_for(source))
        try:
            async with aclosing(self._courier.fetch(source, keys, into)) as blocks:
                async for data in blocks:
                    yield data
        except OSError as error:
            log.warning("A copy through %s broke: %r", backend or "no backend", error)
            self._broken.add(attempt)

    def _stuck(self) -> EngineError:
        limit_s = self._post.instance.step_timeout_s
        return EngineError(f"The engine finished no step in {limit_s:g} s (--step-timeout-s).")

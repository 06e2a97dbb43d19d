"""`--output-queue rayqueue`: instances' messages to a gateway go through a Ray actor.

Their heartbeats take the same path, so a link still delivers in order or breaks.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvferry.protocol.messages import Hello, Mailbox
from kvferry.rpc.link import Link
from kvferry.rpc.settings import LinkSettings

log = logging.getLogger(__name__)

_LONG_POLL_S = 0.5


class OutputQueue:
    """The actor. Its size is bounded, because instances disconnect from a silent gateway."""

    def __init__(self) -> None:
        self._items: list[tuple[str, bytes]] = []
        self._filled = asyncio.Event()

    async def put(self, slot: str, data: bytes) -> None:
        self._items.append((slot, data))
        self._filled.set()

    async def take(self) -> list[tuple[str, bytes]]:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONG_POLL_S):
                await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items


class Inbox:
    """The gateway's end of the queue."""

    def __init__(self, settings: LinkSettings) -> None:
        self._timeout_s = settings.heartbeat_timeout_s
        self._links: dict[str, Link] = {}
        self._name = ""
        self._is_up = asyncio.Event()

    async def run(self) -> NoReturn:
        """Keeps a queue actor alive, and passes what arrives there to its links."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        while True:
            self._name = f"queue-{secrets.token_hex(8)}"
            options = ray.remote(OutputQueue).options(
                name=self._name, num_cpus=0, scheduling_strategy=here
            )
            queue: Any = await asyncio.to_thread(options.remote)
            try:
                await queue.take.remote()
                self._is_up.set()
                await self._empty(queue)
            except (RayError, TimeoutError) as error:
                log.warning("The output queue is lost, and is made anew: %s", type(error).__name__)
            self._is_up.clear()
            for link in self._links.values():
                link.close()
            await asyncio.to_thread(ray.kill, queue)

    async def _empty(self, queue: Any) -> NoReturn:
        while True:
            async with asyncio.timeout(_LONG_POLL_S + self._timeout_s):
                items = await queue.take.remote()
            for slot, data in items:
                if (link := self._links.get(slot)) and not link.is_closed:
                    link.reader.feed_data(data)

    @asynccontextmanager
    async def redirect(self, link: Link, peer: Hello) -> AsyncIterator[None]:
        if not peer.instance:
            yield
            return
        await self._is_up.wait()
        self._links[slot := secrets.token_hex(16)] = link
        from_socket, link.reader = link.reader, asyncio.StreamReader()

        async def follow_the_socket() -> None:
            with suppress(OSError):
                await from_socket.read()
            link.close()
            link.reader.feed_eof()

        following = asyncio.create_task(follow_the_socket())
        link.send(Mailbox(self._name, slot))
        try:
            yield
        finally:
            following.cancel()
            del self._links[slot]


@asynccontextmanager
async def outbox(link: Link, peer: Hello) -> AsyncIterator[None]:
    """The instance's end of the queue. Each put carries all that was sent since the last."""
    if peer.stamp is not None:
        yield
        return
    mailbox = await link.receive()
    assert isinstance(mailbox, Mailbox)
    unsent = asyncio.Queue[bytes]()

    async def forward() -> None:
        with suppress(RayError, ValueError):  # the latter if the queue is gone already
            queue = await asyncio.to_thread(ray.get_actor, mailbox.queue)
            while True:
                frames = [await unsent.get(), *(unsent.get_nowait() for _ in range(unsent.qsize()))]
                await queue.put.remote(mailbox.slot, b"".join(frames))
        link.close()

    link.write = unsent.put_nowait
    forwarding = asyncio.create_task(forward())
    try:
        yield
    finally:
        forwarding.cancel()

"""Hosts a role on real links and the real clock."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from kvferry.links.link import Link
from kvferry.links.settings import LinkSettings
from kvferry.protocol.errors import PeerError
from kvferry.protocol.messages import Closed, Hello, Message
from kvferry.protocol.roles import TICK_S, Action, Role, Send

log = logging.getLogger(__name__)

_REDIAL_S = 0.05


class Switchboard:
    """Feeds a role its messages and sends what it says. Other actions go to `on_action`."""

    def __init__(
        self, hello: Hello, role: Role, on_action: Callable[[Action], None], settings: LinkSettings
    ) -> None:
        self._hello = hello
        self._role = role
        self._on_action = on_action
        self._timeout_s = settings.heartbeat_timeout_s
        self._senders: dict[str, Callable[[Message], object]] = {}
        self._links: dict[str, Link] = {}

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if not isinstance(action, Send):
                self._on_action(action)
            elif send := self._senders.get(action.to):
                send(action.message)

    async def keep_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_S)
            self.perform(self._role.tick(time.monotonic()))

    def join(self, other: "Switchboard") -> None:
        """Link two roles that share a process."""
        loop = asyncio.get_running_loop()
        for near, far in ((self, other), (other, self)):
            deliver = partial(far._receive, near._hello.name)
            send: Callable[[Message], object] = partial(loop.call_soon, deliver)
            near._senders[far._hello.name] = send
            send(near._hello)

    async def listen(self, path: str) -> asyncio.Server:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._carry(Link(reader, writer, self._timeout_s))
            except PeerError as error:
                log.warning("Refused a link. %s", error)

        return await asyncio.start_unix_server(accept, path)

    async def dial(self, path: str) -> NoReturn:
        """Keep a link to whoever listens at `path`, until cancelled or a `PeerError`."""
        while True:
            with suppress(OSError):
                await self._carry(Link(*await asyncio.open_unix_connection(path), self._timeout_s))
            await asyncio.sleep(_REDIAL_S)

    async def _carry(self, link: Link) -> None:
        peer = None
        try:
            hello = await link.open(self._hello)
            peer = hello.name
            self._hang_up(peer)  # It gave up on its last link before we noticed.
            self._links[peer], self._senders[peer] = link, link.send
            self._receive(peer, hello)
            async for message in link.messages():
                if self._links.get(peer) is link:
                    self._receive(peer, message)
        except OSError:
            pass
        finally:
            link.close()
            if peer and self._links.get(peer) is link:
                self._hang_up(peer)

    def _hang_up(self, peer: str) -> None:
        if link := self._links.pop(peer, None):
            link.close()
            del self._senders[peer]
            self._receive(peer, Closed())

    def _receive(self, peer: str, message: Message) -> None:
        self.perform(self._role.handle(peer, message, time.monotonic()))

"""Runs a role's decisions on real links and the real clock."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from kvferry.protocol.actions import TICK_S, Action, Role, Send
from kvferry.protocol.errors import PeerError
from kvferry.protocol.messages import Closed, Hello, Message
from kvferry.rpc.addresses import is_path, join_address, split_address
from kvferry.rpc.auth import Secret
from kvferry.rpc.link import Link
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.socket_file import listen_at_path

log = logging.getLogger(__name__)

Redirect = Callable[[Link, Hello], AbstractAsyncContextManager[object]]
"""Within this context, one direction of a new link bypasses its socket."""

_REDIAL_S = 0.05
_REDIAL_AFTER_ERROR_S = 2.0


class Transport:
    """Passes a role its messages, and sends its replies. Other actions go to `on_action`."""

    def __init__(
        self,
        hello: Hello,
        role: Role,
        on_action: Callable[[Action], None],
        settings: LinkSettings,
        secret: Secret,
    ) -> None:
        self.hello = hello
        self.redirect: Redirect = lambda link, peer: nullcontext()
        self._role = role
        self._on_action = on_action
        self._timeout_s = settings.heartbeat_timeout_s
        self._secret = secret
        self._senders: dict[str, Callable[[Message], object]] = {}
        self._links: dict[str, Link] = {}
        self._dials: dict[str, asyncio.Task[None]] = {}

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if not isinstance(action, Send):
                self._on_action(action)
            elif send := self._senders.get(action.to):
                send(action.message)

    async def keep_time(self) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(TICK_S)
                self.perform(self._role.tick(time.monotonic()))
        finally:
            self.keep(())

    def join(self, other: "Transport") -> None:
        """Links two roles that share a process."""
        loop = asyncio.get_running_loop()
        for near, far in ((self, other), (other, self)):
            deliver = partial(far._receive, near.hello.name)
            send: Callable[[Message], object] = partial(loop.call_soon, deliver)
            near._senders[far.hello.name] = send
            send(near.hello)

    @asynccontextmanager
    async def listen(self, where: str) -> AsyncIterator[str]:
        """Listens at a path, or at any free port of a host, and puts the address in `hello`."""

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._run_link(Link(reader, writer, self._timeout_s), is_caller=False)
            except PeerError as error:
                log.warning("Refused a link. %s", error)

        async with AsyncExitStack() as stack:
            if is_path(address := where):
                await stack.enter_async_context(listen_at_path(accept, Path(where)))
            else:
                server = await asyncio.start_server(accept, where, 0)
                stack.callback(server.close)
                address = join_address(where, server.sockets[0].getsockname()[1])
            self.hello = replace(self.hello, address=address)
            yield address

    async def dial(self, address: str) -> NoReturn:
        """Keeps a link to whoever listens there, until cancelled or a `PeerError`."""
        while True:
            with suppress(OSError):
                async with asyncio.timeout(self._timeout_s):
                    streams = await (
                        asyncio.open_unix_connection(address)
                        if is_path(address)
                        else asyncio.open_connection(*split_address(address))
                    )
                await self._run_link(Link(*streams, self._timeout_s), is_caller=True)
            await asyncio.sleep(_REDIAL_S)

    def keep(self, addresses: Iterable[str]) -> None:
        """From now on, keeps links to these addresses and to no others."""
        wanted = set(addresses)
        for address in self._dials.keys() - wanted:
            self._dials.pop(address).cancel()
        for address in wanted - self._dials.keys():
            self._dials[address] = asyncio.create_task(self._redial(address))

    async def _redial(self, address: str) -> None:
        while True:
            try:
                await self.dial(address)
            except PeerError as error:  # Another program may have taken a dead peer's port.
                log.warning("No link to %s. %s", address, error)
            except Exception:
                log.exception("The link to %s failed", address)
            await asyncio.sleep(_REDIAL_AFTER_ERROR_S)

    async def _run_link(self, link: Link, *, is_caller: bool) -> None:
        peer = None
        try:
            hello = await link.open(self.hello, self._secret, is_caller=is_caller)
            async with self.redirect(link, hello):
                peer = hello.name
                self._disconnect(peer)  # It gave up on its last link before we noticed.
                self._links[peer], self._senders[peer] = link, link.send
                self._receive(peer, hello)
                async for message in link.messages():
                    if self._links.get(peer) is link:
                        self._receive(peer, message)
        except (OSError, EOFError):
            pass
        finally:
            link.close()
            if peer and self._links.get(peer) is link:
                self._disconnect(peer)

    def _disconnect(self, peer: str) -> None:
        if link := self._links.pop(peer, None):
            link.close()
            del self._senders[peer]
            self._receive(peer, Closed())

    def _receive(self, peer: str, message: Message) -> None:
        self.perform(self._role.handle(peer, message, time.monotonic()))

"""Runs a role's decisions on real links and the real clock."""

import asyncio
import logging
import socket
import ssl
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
from kvferry.protocol.follower import Follower
from kvferry.protocol.messages import Closed, Hello, Message
from kvferry.rpc.addresses import is_path, join_address, route_of, split_address
from kvferry.rpc.auth import Secret
from kvferry.rpc.link import Link
from kvferry.rpc.port import Port, preamble
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.socket_file import listen_at_path

log = logging.getLogger(__name__)

Redirect = Callable[[Link, Hello], AbstractAsyncContextManager[object]]
"""Within this context, one direction of a new link bypasses its socket."""

_REDIAL_S = 0.05
_REDIAL_AFTER_ERROR_S = 2.0


class _AlreadyLinkedError(Exception):
    """A peer may have several addresses. A second link would replace the first, without end."""


class Transport:
    """Passes a role its messages, and sends its replies. Other actions go to `on_action`."""

    def __init__(
        self,
        hello: Hello,
        role: Role,
        on_action: Callable[[Action], None],
        settings: LinkSettings,
        secret: Secret,
        follower: Follower | None = None,
    ) -> None:
        """A role that has a `follower` hears from schedulers through it."""
        self.hello = hello
        self.redirect: Redirect = lambda link, peer: nullcontext()
        self._role = role
        self._follower = follower
        self._on_action = on_action
        self._timeout_s = settings.heartbeat_timeout_s
        self._secret = secret
        self._senders: dict[str, Callable[[Message], object]] = {}
        self._links: dict[str, Link] = {}
        self._wanted: set[str] = set()
        self._dials: dict[str, asyncio.Task[None]] = {}
        self._dialled: dict[str, str] = {}
        """The peer that each address has led to, for as long as their link lasts."""

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if not isinstance(action, Send):
                self._on_action(action)
                continue
            for name in self._follower.addressees(action) if self._follower else (action.to,):
                if send := self._senders.get(name):
                    send(action.message)

    async def keep_time(self) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(TICK_S)
                self.perform(self._role.tick(time.monotonic()))
        finally:
            self.close()

    def join(self, other: "Transport") -> None:
        """Links two roles that share a process."""
        loop = asyncio.get_running_loop()
        for near, far in ((self, other), (other, self)):
            deliver = partial(far._receive, near.hello.name)
            send: Callable[[Message], object] = partial(loop.call_soon, deliver)
            near._senders[far.hello.name] = send
            send(near.hello)

    @asynccontextmanager
    async def listen(self, where: str | Port, route: str = "") -> AsyncIterator[str]:
        """Listens at a path, at any free port of a host, or at a route of a port.

        It puts the address in `hello`.
        """
        async with AsyncExitStack() as stack:
            if isinstance(where, Port):
                accept = partial(self._accept_socket, self._tls(route, is_caller=False))
                address = await stack.enter_async_context(where.route(route, accept))
            elif is_path(address := where):
                plain = partial(self._accept, None)
                await stack.enter_async_context(listen_at_path(plain, Path(where)))
            else:
                encrypted = partial(self._accept, self._tls("", is_caller=False))
                server = await asyncio.start_server(encrypted, where, 0)
                stack.callback(server.close)
                address = join_address(where, server.sockets[0].getsockname()[1])
            self.hello = replace(self.hello, address=address)
            yield address

    async def dial(self, address: str) -> NoReturn:
        """Keeps a link to whoever listens there, until cancelled or a `PeerError`."""
        while True:
            await self._dial_once(address)
            await asyncio.sleep(_REDIAL_S)

    def keep(self, addresses: Iterable[str]) -> None:
        """From now on, dials these addresses and no others. A link that is open stays so."""
        self._wanted = set(addresses)
        for address in self._wanted - self._dials.keys():
            self._dials[address] = asyncio.create_task(self._redial(address))

    def keep_only(self, addresses: Iterable[str]) -> None:
        """The same, but the other links that it has made end at once."""
        self.keep(addresses)
        for address in self._dials.keys() - self._wanted:
            self._dials.pop(address).cancel()
            self.disconnect(self._dialled.get(address, ""))

    def close(self) -> None:
        """Ends the links that `keep` has made."""
        self.keep_only(())

    def disconnect(self, peer: str) -> None:
        if link := self._links.pop(peer, None):
            link.close()
            del self._senders[peer]
            self._receive(peer, Closed())

    def _tls(self, route: str, *, is_caller: bool) -> ssl.SSLContext:
        from kvferry.rpc.encryption.tls import cluster_context

        return cluster_context(self._secret, route, is_caller=is_caller)

    async def _accept_socket(self, tls: ssl.SSLContext, sock: socket.socket) -> None:
        await self._accept(tls, *await asyncio.open_connection(sock=sock))

    async def _accept(
        self, tls: ssl.SSLContext | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            await self._run_link(Link(reader, writer, self._timeout_s), tls, dialled=None)
        except PeerError as error:
            log.warning("Refused a link. %s", error)

    async def _redial(self, address: str) -> None:
        while address in self._wanted:
            pause_s = _REDIAL_AFTER_ERROR_S
            try:
                await self._dial_once(address)
                pause_s = _REDIAL_S
            except _AlreadyLinkedError:
                pass
            except PeerError as error:  # Another program may have taken a dead peer's port.
                log.warning("No link to %s. %s", address, error)
            except Exception:
                log.exception("The link to %s failed", address)
            await asyncio.sleep(pause_s)
        del self._dials[address]

    async def _dial_once(self, address: str) -> None:
        try:
            with suppress(OSError):
                async with asyncio.timeout(self._timeout_s):
                    reader, writer = await (
                        asyncio.open_unix_connection(address)
                        if is_path(address)
                        else asyncio.open_connection(*split_address(address))
                    )
                writer.write(preamble(address))
                tls = None if is_path(address) else self._tls(route_of(address), is_caller=True)
                await self._run_link(Link(reader, writer, self._timeout_s), tls, dialled=address)
        finally:
            self._dialled.pop(address, None)

    def _claim(self, address: str, peer: str) -> None:
        if peer in self._dialled.values():
            raise _AlreadyLinkedError
        self._dialled[address] = peer

    async def _run_link(self, link: Link, tls: ssl.SSLContext | None, dialled: str | None) -> None:
        peer, claim = None, partial(self._claim, dialled or "")
        try:
            hello = await link.open(
                self.hello, self._secret, is_caller=bool(dialled), tls=tls, claim=claim
            )
            async with self.redirect(link, hello):
                peer = hello.name
                self.disconnect(peer)  # It gave up on its last link before we noticed.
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
                self.disconnect(peer)

    def _receive(self, peer: str, message: Message) -> None:
        self.perform((self._follower or self._role).handle(peer, message, time.monotonic()))

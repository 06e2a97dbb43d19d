"""The base of the backends in which each pair of peers keeps a connection.

A pair sets up whatever else it needs by itself, so peers come and go with no group to rebuild. The
reader sends a batch of block hashes, and the source sends the count of those that it holds, and
then the blocks. Hashes include the model's fingerprint, so a peer with another KV format has none.
"""

import asyncio
import logging
import socket
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from typing import Generic, TypeVar

from kvferry.kv.transfer.backend import Backend, TransferContext
from kvferry.kv.transfer.peer_socket import PeerSocket
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import PeerError
from kvferry.rpc.addresses import family_of, join_address, split_address

log = logging.getLogger(__name__)

Pair = TypeVar("Pair")

_IDLE_S = 60.0
_ACCEPT_RETRY_S = 0.1


class _UnansweredError(ConnectionError):
    pass


async def _request_blocks(connection: PeerSocket, hashes: list[BlockHash]) -> int:
    """Returns how many of the blocks the source is about to send."""
    try:
        await connection.send_value(hashes)
        return min(len(hashes), await connection.receive_value(int))
    except ConnectionError as error:
        raise _UnansweredError(*error.args) from None


class PairedBackend(Backend, Generic[Pair]):
    pairing_s = 0.0
    """How much longer than a batch it may take to set a pair up."""

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        self._idle: dict[PeerSocket, tuple[str, Pair, asyncio.TimerHandle]] = {}

    @abstractmethod
    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> Pair: ...

    @abstractmethod
    async def _send(self, connection: PeerSocket, pair: Pair, blocks: list[memoryview]) -> None:
        """Return once the blocks may change."""

    @abstractmethod
    async def _receive(
        self, connection: PeerSocket, pair: Pair, into: list[memoryview]
    ) -> None: ...

    def _bind(self) -> tuple[socket.socket, str]:
        listener = socket.create_server((self.context.host, 0), family=family_of(self.context.host))
        return listener, join_address(self.context.host, listener.getsockname()[1])

    def _target(self, address: str) -> tuple[socket.AddressFamily, str | tuple[str, int]]:
        host, port = split_address(address)
        return family_of(host), (host, port)

    def _preamble(self, address: str) -> bytes:
        return b""

    def listen(self) -> AbstractAsyncContextManager[str]:
        return self._listen()

    @asynccontextmanager
    async def _listen(self) -> AsyncIterator[str]:
        listener, address = self._bind()
        listener.setblocking(False)
        with listener:
            async with asyncio.TaskGroup() as tasks:
                accepting = tasks.create_task(self._accept(listener))
                yield address
                accepting.cancel()
        for connection in list(self._idle):
            self._discard(connection)

    async def read(self, address: str, hashes: list[BlockHash], into: list[memoryview]) -> int:
        while idle := next((c for c, (peer, *_) in self._idle.items() if peer == address), None):
            # A source that stalled past its deadline may have closed a connection that looks open.
            with suppress(_UnansweredError):
                return await self._read(address, idle, self._take_idle(idle), hashes, into)
        return await self._read(address, *await self._connect(address), hashes, into)

    async def _read(
        self,
        address: str,
        connection: PeerSocket,
        pair: Pair,
        hashes: list[BlockHash],
        into: list[memoryview],
    ) -> int:
        try:
            async with self.in_time():
                if count := await _request_blocks(connection, hashes):
                    await self._receive(connection, pair, into[:count])
        except BaseException:
            connection.close()
            raise
        loop = asyncio.get_running_loop()
        self._idle[connection] = address, pair, loop.call_later(_IDLE_S, self._discard, connection)
        loop.add_reader(connection.socket.fileno(), self._discard, connection)  # Its peer is gone.
        return count

    def _take_idle(self, connection: PeerSocket) -> Pair:
        _, pair, timer = self._idle.pop(connection)
        timer.cancel()
        asyncio.get_running_loop().remove_reader(connection.socket.fileno())
        return pair

    def _discard(self, connection: PeerSocket) -> None:
        self._take_idle(connection)
        connection.close()

    async def _connect(self, address: str) -> tuple[PeerSocket, Pair]:
        family, target = self._target(address)
        connection = PeerSocket(socket.socket(family))
        try:
            async with self.in_time():
                await asyncio.get_running_loop().sock_connect(connection.socket, target)
                await connection.send(self._preamble(address))
            return connection, await self._open(connection, is_reader=True)
        except BaseException:
            connection.close()
            raise

    async def _open(self, connection: PeerSocket, *, is_reader: bool) -> Pair:
        context = self.context
        try:
            async with self.in_time():
                await context.secret.challenge(
                    connection.send, connection.receive, is_caller=is_reader
                )
        except PeerError as error:
            raise PermissionError(str(error)) from None
        async with asyncio.timeout(context.settings.transfer_timeout_s + self.pairing_s):
            return await self._pair(connection, is_reader=is_reader)

    async def _accept(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as readers:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                    readers.create_task(self._answer(PeerSocket(sock)))
                except OSError:  # out of files, or the reader has already left
                    await asyncio.sleep(_ACCEPT_RETRY_S)

    async def _answer(self, connection: PeerSocket) -> None:
        try:
            with closing(connection):
                pair = await self._open(connection, is_reader=False)
                while True:
                    async with asyncio.timeout(2 * _IDLE_S):
                        hashes = await connection.receive_value(list[BlockHash])
                    async with (
                        self.in_time(),
                        self.context.pin_blocks(hashes[: self.batch_blocks]) as blocks,
                    ):
                        await connection.send_value(len(blocks))
                        if blocks:
                            await self._send(connection, pair, blocks)
                    await asyncio.sleep(0)  # A fast peer must not keep heartbeats waiting.
        except OSError as error:
            log.debug("A reader of blocks went away: %r", error)
        except Exception:
            log.exception("Serving blocks failed")

"""The tcp backend: blocks go over the pair's connection, straight from pool to pool."""

from contextlib import AbstractAsyncContextManager

from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket
from kvferry.rpc.port import preamble


class Tcp(PairedBackend[None]):
    def listen(self) -> AbstractAsyncContextManager[str]:
        if not (port := self.context.port):
            return super().listen()
        return port.route("blocks", lambda sock: self._answer(PeerSocket(sock)))

    def _preamble(self, address: str) -> bytes:
        return preamble(address)

    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> None:
        return None

    async def _send(self, connection: PeerSocket, pair: None, blocks: list[memoryview]) -> None:
        for block in blocks:
            await connection.send(block)

    async def _receive(self, connection: PeerSocket, pair: None, into: list[memoryview]) -> None:
        for block in into:
            await connection.receive_into(block)

"""The tcp backend: blocks go over the pair's connection, straight from pool to pool."""

from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket


class Tcp(PairedBackend[None]):
    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> None:
        return None

    async def _send(self, connection: PeerSocket, pair: None, blocks: list[memoryview]) -> None:
        for block in blocks:
            await connection.send(block)

    async def _receive(self, connection: PeerSocket, pair: None, into: list[memoryview]) -> None:
        for block in into:
            await connection.receive_into(block)

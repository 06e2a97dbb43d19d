"""Blocks over the pair's own connection, from one pool straight into the other."""

from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket


class Tcp(PairedBackend[None]):
    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> None:
        return None

    async def _give(self, connection: PeerSocket, pair: None, blocks: list[memoryview]) -> None:
        for block in blocks:
            await connection.send(block)

    async def _take(self, connection: PeerSocket, pair: None, into: list[memoryview]) -> None:
        for block in into:
            await connection.receive_into(block)

"""Blocks over the pair's own connection, from one pool straight into the other."""

from kvferry.transfer.connection import Connection
from kvferry.transfer.paired import PairedBackend


class Tcp(PairedBackend[None]):
    async def _pair(self, connection: Connection, *, is_reader: bool) -> None:
        return None

    async def _give(self, connection: Connection, pair: None, blocks: list[memoryview]) -> None:
        for block in blocks:
            await connection.send(block)

    async def _take(self, connection: Connection, pair: None, into: list[memoryview]) -> None:
        for block in into:
            await connection.receive_into(block)

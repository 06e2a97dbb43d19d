"""The tcp backend: blocks go over the pair's connection, which is encrypted by default."""

from contextlib import AbstractAsyncContextManager
from functools import partial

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
        """Either end may ask for encryption, and one that does never goes on without it."""
        is_wanted = self.context.settings.encrypt_kv_transfer
        await connection.send_value(is_wanted)
        if await connection.receive_value(bool) or is_wanted:
            from kvferry.rpc.encryption.records import exchange_keys

            receive = partial(connection.receive_value, bytes)
            connection.cipher = await exchange_keys(
                self.context.secret, connection.send_value, receive, is_caller=is_reader
            )

    async def _send(self, connection: PeerSocket, pair: None, blocks: list[memoryview]) -> None:
        for block in blocks:
            await connection.send(block)

    async def _receive(self, connection: PeerSocket, pair: None, into: list[memoryview]) -> None:
        for block in into:
            await connection.receive_into(block)

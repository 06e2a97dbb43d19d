"""The backend that copies pages between two vLLMs' workers, each rank to its counterpart.

The instances only say which pages, and where they go. No KV passes through them.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from kvferry.engines.vllm import wire
from kvferry.engines.vllm.connectors import Connectors
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.nixl_agent import Card
from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError


class DirectBackend(PairedBackend[int]):
    """In place of a block's bytes, it takes where the page lies.

    A worker may finish a cancelled read, but does so before any later message about those pages.
    """

    batch_mb = 16
    window = 1  # A worker does one thing at a time.
    pairing_s = 10.0

    def __init__(self, context: TransferContext, connectors: Connectors) -> None:
        super().__init__(replace(context, pin_blocks=self._locate))
        self._connectors = connectors
        self._pairs = count()

    async def start(self) -> None:
        host, settings = self.context.host, self.context.settings
        protocol, timeout_s = settings.kvtransfer_protocol, settings.transfer_timeout_s
        await self._ask_all(wire.StartNixl(host, protocol, self.batch_blocks, timeout_s))

    @asynccontextmanager
    async def _locate(self, hashes: list[BlockHash]) -> AsyncIterator[list[Any]]:
        yield list(zip(hashes, await self._connectors.locate(hashes), strict=False))

    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> int:
        pair, ranks = next(self._pairs), self._connectors.ranks
        connection.resources.callback(self._connectors.tell_workers, wire.ClosePair(pair))
        if is_reader:
            await connection.send_value(await self._ask_all(wire.OpenPair(pair)))
            await connection.receive(1)
        elif len(cards := await connection.receive_value(list[Card])) == ranks:
            await self._ask([wire.OpenPair(pair, card) for card in cards])
            await connection.send(b"!")
        else:
            raise ConnectionError("the peer has another number of ranks")
        return pair

    async def _send(self, connection: PeerSocket, pair: int, blocks: list[Any]) -> None:
        hashes, places = map(list, zip(*blocks, strict=True))
        deadline = time.monotonic() + self.context.settings.transfer_timeout_s
        if connection.is_closed_by_peer:  # This process may have been frozen since it was asked.
            raise ConnectionResetError("the reader has left")
        await self._ask_all(wire.Push(pair, [location for location, _ in places], deadline))
        if await self._connectors.locate(hashes) != places:
            raise ConnectionError("vLLM reused a page while it was being read")
        await connection.send(b"!")

    async def _receive(self, connection: PeerSocket, pair: int, into: list[Any]) -> None:
        await connection.receive(1)
        await self._ask_all(wire.Scatter(pair, into))

    async def _ask_all(self, call: wire.Frame) -> list[Card | None]:
        return await self._ask([call] * self._connectors.ranks)

    async def _ask(self, calls: list[wire.Frame]) -> list[Card | None]:
        try:
            results = await self._connectors.ask_workers(calls, wire.NixlResult)
        except EngineError as error:
            raise ConnectionError(str(error)) from None
        if errors := [result.error for result in results if result.error]:
            raise ConnectionError(errors[0])
        return [result.card for result in results]

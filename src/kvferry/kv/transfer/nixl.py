"""The kvtransfer backend, built on NIXL, which runs on RDMA or TCP.

NIXL can't cancel a transfer, so it never writes to a pool. Each end of a pair has an agent of its
own, which knows only one buffer, and which ends with the connection.
"""

import numpy as np

from kvferry.kv.blocks import scatter
from kvferry.kv.transfer.backend import TransferContext, on_a_thread
from kvferry.kv.transfer.nixl_agent import Agent, Card, configure
from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket


class Nixl(PairedBackend[Agent]):
    batch_mb = 8
    window = 4
    pairing_s = 1.0

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        configure(context.host, context.settings.kvtransfer_protocol)
        # Load the libraries, and find a fault, before any request waits.
        Agent(np.empty(1, np.uint8)).close()

    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> Agent:
        agent = await on_a_thread(Agent, np.empty(self.batch_bytes, np.uint8))
        connection.resources.callback(agent.close)
        if is_reader:
            await connection.send_value(agent.card)
            await connection.receive(1)
        else:
            agent.meet(await connection.receive_value(Card))
            await connection.send(b"!")
        return agent

    async def _send(self, connection: PeerSocket, pair: Agent, blocks: list[memoryview]) -> None:
        size = len(blocks) * self.context.block_bytes
        np.concatenate(blocks, out=pair.buffer[:size])
        await pair.write(0, size)
        await connection.send(b"!")

    async def _receive(self, connection: PeerSocket, pair: Agent, into: list[memoryview]) -> None:
        await connection.receive(1)
        scatter(pair.buffer[: len(into) * self.context.block_bytes], into)

"""The kvtransfer backend, built on NIXL, which runs on RDMA or TCP.

NIXL can't cancel a transfer, so it never writes to a pool. Each end of a pair has an agent of its
own, which knows only one buffer, and which ends with the connection.
"""

import asyncio
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import psutil

from kvferry.kv.blocks import scatter
from kvferry.kv.transfer.backend import TransferContext, on_a_thread
from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket

_POLL_S = 0.001
_IDLE_WAIT_US = 100_000


class Agent:
    """One end of a pair. It uses NIXL's bindings, since its Python API starts a busy thread."""

    def __init__(self, buffer: np.ndarray) -> None:
        self._nixl = nixl = import_module("nixl_cu12._bindings")  # UCX reads its settings now.
        self.buffer = buffer
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAIT_US
        with _as_connection_error():
            self._agent: Any = nixl.nixlAgent(secrets.token_hex(8), config)
            self._agent.createBackend("UCX", {})
            whole = nixl.nixlRegDList(nixl.DRAM_SEG, [(buffer.ctypes.data, len(buffer), 0, "")])
            self._agent.registerMem(whole, [])
            self.card: tuple[bytes, int] = self._agent.getLocalMD(), self.buffer.ctypes.data

    def meet(self, card: tuple[bytes, int]) -> None:
        with _as_connection_error():
            self._peer, self._peers_buffer = self._agent.loadRemoteMD(card[0]), card[1]

    async def read(self, start: int, end: int) -> None:
        """Copies a range of the peer's buffer into the same range of ours."""
        nixl, agent = self._nixl, self._agent
        ours, theirs = (
            nixl.nixlXferDList(nixl.DRAM_SEG, [(address + start, end - start, 0)])
            for address in (self.buffer.ctypes.data, self._peers_buffer)
        )
        with _as_connection_error():
            transfer = agent.createXferReq(nixl.NIXL_READ, ours, theirs, self._peer, "", [])
            try:
                status = agent.postXferReq(transfer, b"")
                while status == nixl.NIXL_IN_PROG:
                    await asyncio.sleep(_POLL_S)
                    status = agent.getXferStatus(transfer)
            finally:
                agent.releaseXferReq(transfer)
        if status != nixl.NIXL_SUCCESS:
            raise ConnectionError(f"NIXL said {status}")

    def close(self) -> None:
        self._agent = None  # before its buffer


class Nixl(PairedBackend[Agent]):
    batch_mb = 2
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
            agent.meet(await connection.receive_value(tuple[bytes, int]))
        else:
            await connection.send_value(agent.card)
        return agent

    async def _send(self, connection: PeerSocket, pair: Agent, blocks: list[memoryview]) -> None:
        np.concatenate(blocks, out=pair.buffer[: len(blocks) * self.context.block_bytes])
        await connection.send(b"!")

    async def _receive(self, connection: PeerSocket, pair: Agent, into: list[memoryview]) -> None:
        await connection.receive(1)
        await pair.read(0, size := len(into) * self.context.block_bytes)
        scatter(pair.buffer[:size], into)


def configure(host: str, protocol: str) -> None:
    """Left to itself, UCX listens on every interface, and takes over some signals."""
    defaults = {"UCX_TLS": "ib", "UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0"}
    if protocol == "tcp":
        addresses = psutil.net_if_addrs().items()
        own = (name for name, some in addresses if any(one.address == host for one in some))
        defaults |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": next(own, "lo")}
    for name, value in (defaults | {"NIXL_LOG_LEVEL": "FATAL"}).items():
        os.environ.setdefault(name, value)


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """NIXL's errors have no base class of their own."""
    try:
        yield
    except Exception as error:
        raise ConnectionError(f"NIXL failed: {error!r}") from error

"""Blocks through NIXL, the transfer engine that runs on RDMA or TCP.

NIXL can't call a transfer off. So each end of a pair has an agent of its own, which ends with the
connection. The lender's offers one buffer, so that peers needn't hear of each new batch's memory.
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

from kvferry.transfer.backend import Site, on_a_thread
from kvferry.transfer.connection import Connection
from kvferry.transfer.paired import PairedBackend
from kvferry.transfer.shared import address_of

_POLL_S = 0.001
_IDLE_WAIT_US = 100_000


class Agent:
    """It uses NIXL's bindings, as the class above them makes a thread that never sleeps."""

    def __init__(self) -> None:
        self._nixl = nixl = import_module("nixl_cu12._bindings")  # UCX reads its settings now.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAIT_US
        with _as_connection_error():
            self._agent: Any = nixl.nixlAgent(secrets.token_hex(8), config)
            self._agent.createBackend("UCX", {})

    def offer(self, buffer: np.ndarray) -> tuple[bytes, int]:
        """Returns the card that a reader needs."""
        self.buffer = buffer
        with _as_connection_error():
            self.register([buffer.data])
            return self._agent.getLocalMD(), buffer.ctypes.data

    def meet(self, card: tuple[bytes, int]) -> None:
        with _as_connection_error():
            self._peer, self._peers_buffer = self._agent.loadRemoteMD(card[0]), card[1]

    def register(self, views: list[memoryview]) -> Any:
        ranges = [(address_of(view), len(view), 0, "") for view in views]
        self._agent.registerMem(listed := self._nixl.nixlRegDList(self._nixl.DRAM_SEG, ranges), [])
        return listed

    async def fill(self, blocks: list[memoryview]) -> None:
        """From the start of the peer's buffer. If this fails, the agent must be closed."""
        with _as_connection_error():
            registered = self.register(blocks)
            await self.read(0, blocks)
            self._agent.deregisterMem(registered, [])

    async def read(self, offset: int, into: list[memoryview]) -> None:
        nixl, size, first = self._nixl, len(into[0]), self._peers_buffer + offset
        ours, theirs = (
            nixl.nixlXferDList(nixl.DRAM_SEG, [(address, size, 0) for address in addresses])
            for addresses in (map(address_of, into), range(first, first + size * len(into), size))
        )
        transfer = self._agent.createXferReq(nixl.NIXL_READ, ours, theirs, self._peer, "", [])
        try:
            status = self._agent.postXferReq(transfer, b"")
            while status == nixl.NIXL_IN_PROG:
                await asyncio.sleep(_POLL_S)
                status = self._agent.getXferStatus(transfer)
        finally:
            self._agent.releaseXferReq(transfer)
        if status != nixl.NIXL_SUCCESS:
            raise ConnectionError(f"NIXL said {status}")

    def close(self) -> None:
        """This is the only reference, so its thread and its sockets end here."""
        self._agent = None


class KvTransfer(PairedBackend[Agent]):
    batch_mb = 2
    window = 4
    pairing_s = 1.0

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        configure(site.host, site.settings.kvtransfer_protocol)
        Agent().close()  # Load the libraries, and find a fault, before any request waits.

    async def _pair(self, connection: Connection, *, is_reader: bool) -> Agent:
        agent = await on_a_thread(Agent)
        connection.belongings.callback(agent.close)
        if is_reader:
            agent.meet(await connection.receive_value(tuple[bytes, int]))
        else:
            buffer = np.empty(self.batch_blocks * self.site.block_bytes, np.uint8)
            await connection.send_value(agent.offer(buffer))
        return agent

    async def _give(self, connection: Connection, pair: Agent, blocks: list[memoryview]) -> None:
        np.concatenate(blocks, out=pair.buffer[: len(blocks) * self.site.block_bytes])
        await connection.send(b"!")

    async def _take(self, connection: Connection, pair: Agent, into: list[memoryview]) -> None:
        await connection.receive(1)
        await pair.fill(into)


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

"""How the ranks of a unit find each other while they load: through the supervisor."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from kvferry.protocol.control import RendezvousEntries
from kvferry.protocol.errors import CallError
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.types import Unit
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.config import RpcConfig

_POLL_S = 0.05


class Rendezvous:
    """A `Rank`. It is made on the event loop, and used from the thread that loads."""

    def __init__(self, rpc: RpcConfig, unit: Unit, index: int) -> None:
        self.size = unit.size
        self.index = index
        self.host = rpc.host or LOOPBACK
        self._unit = unit.id
        # Under its own name, the supervisor would take it for loaded.
        self._rpc = replace(rpc, id=f"{rpc.id}, loading")
        self._loop = asyncio.get_running_loop()
        self._notes: dict[str, bytes] = {}

    def share(self, key: str, value: bytes) -> None:
        asyncio.run_coroutine_threadsafe(self._exchange({key: value}, key), self._loop).result()

    def read(self, key: str) -> bytes:
        if key not in self._notes:
            asyncio.run_coroutine_threadsafe(self._exchange({}, key), self._loop).result()
        return self._notes[key]

    async def _exchange(self, notes: dict[str, bytes], until: str) -> None:
        channel = self._rpc.control_channel(lambda *_: asyncio.sleep(0))
        async with asyncio.TaskGroup() as tasks:
            link = tasks.create_task(channel.transport.dial(self._rpc.supervisor))
            while until not in self._notes:
                await asyncio.sleep(_POLL_S)
                with suppress(CallError):
                    self._notes = (
                        await channel.call(SUPERVISOR, RendezvousEntries(self._unit, notes)) or {}
                    )
            link.cancel()

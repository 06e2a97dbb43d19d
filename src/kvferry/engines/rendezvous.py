"""How the ranks of a unit find each other while they load: through the supervisor."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from kvferry.protocol.control import RendezvousEntries
from kvferry.protocol.errors import CallError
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
        self._rpc = replace(rpc, id=f"{rpc.id}, loading", fingerprint="", process=None)
        self._loop = asyncio.get_running_loop()
        self._notes: dict[str, bytes] = {}
        self._own: dict[str, bytes] = {}
        """They are sent again each time, in case a supervisor is new."""

    def share(self, key: str, value: bytes) -> None:
        self._own[key] = value
        asyncio.run_coroutine_threadsafe(self._exchange(key), self._loop).result()

    def read(self, key: str) -> bytes:
        if key not in self._notes:
            asyncio.run_coroutine_threadsafe(self._exchange(key), self._loop).result()
        return self._notes[key]

    async def _exchange(self, until: str) -> None:
        channel = self._rpc.control_channel(lambda *_: asyncio.sleep(0))
        async with asyncio.TaskGroup() as tasks:
            link = tasks.create_task(self._rpc.link_to_supervisors(channel))
            while until not in self._notes:
                await asyncio.sleep(_POLL_S)
                with suppress(CallError):
                    entries = RendezvousEntries(self._unit, self._own)
                    channel.notify_all(entries)
                    self._notes = await channel.call_leader(entries) or {}
            link.cancel()

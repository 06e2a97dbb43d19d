"""How the ranks of a unit find each other while they load: through the supervisor."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.protocol.control import Meet
from kvferry.protocol.errors import CallError
from kvferry.protocol.messages import SUPERVISOR
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.control_channel import ControlChannel

_POLL_S = 0.05


class Rendezvous:
    """A `Rank`. It is made on the event loop, and used from the thread that loads."""

    def __init__(self, spec: ProcessSpec) -> None:
        self.size = spec.unit.size
        self.index = spec.index % self.size
        self.host = spec.host or LOOPBACK
        self._spec = spec
        self._loop = asyncio.get_running_loop()
        self._notes: dict[str, bytes] = {}

    def share(self, key: str, value: bytes) -> None:
        asyncio.run_coroutine_threadsafe(self._meet({key: value}, key), self._loop).result()

    def read(self, key: str) -> bytes:
        if key not in self._notes:
            asyncio.run_coroutine_threadsafe(self._meet({}, key), self._loop).result()
        return self._notes[key]

    async def _meet(self, notes: dict[str, bytes], until: str) -> None:
        spec = self._spec
        # Under its own name, the supervisor would take it for loaded.
        hello = replace(spec.hello, name=f"{spec.id}, loading")
        calls = ControlChannel(
            hello,
            lambda *_: asyncio.sleep(0),
            lambda *_: None,
            spec.settings.links,
            spec.secret,
        )
        async with asyncio.TaskGroup() as tasks:
            link = tasks.create_task(calls.transport.dial(spec.supervisor))
            while until not in self._notes:
                await asyncio.sleep(_POLL_S)
                with suppress(CallError):
                    self._notes = await calls.ask(SUPERVISOR, Meet(spec.unit.id, notes)) or {}
            link.cancel()

"""How the ranks of a unit find each other while they load: through the supervisor."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from kvferry.links.calls import Calls
from kvferry.protocol.addresses import LOOPBACK
from kvferry.protocol.errors import AnswerError
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.questions import Meet
from kvferry.runtime.launch import Launch

_POLL_S = 0.05


class Meeting:
    """A `Rank`. It is made on the event loop, and used from the thread that loads."""

    def __init__(self, launch: Launch) -> None:
        self.size = launch.unit.size
        self.index = launch.index % self.size
        self.host = launch.host or LOOPBACK
        self._launch = launch
        self._loop = asyncio.get_running_loop()
        self._notes: dict[str, bytes] = {}

    def share(self, key: str, value: bytes) -> None:
        asyncio.run_coroutine_threadsafe(self._meet({key: value}, key), self._loop).result()

    def read(self, key: str) -> bytes:
        if key not in self._notes:
            asyncio.run_coroutine_threadsafe(self._meet({}, key), self._loop).result()
        return self._notes[key]

    async def _meet(self, notes: dict[str, bytes], until: str) -> None:
        launch = self._launch
        # Under its own name, the supervisor would take it for loaded.
        hello = replace(launch.hello, name=f"{launch.id}, loading")
        calls = Calls(
            hello,
            lambda *_: asyncio.sleep(0),
            lambda *_: None,
            launch.settings.links,
            launch.secret,
        )
        async with asyncio.TaskGroup() as tasks:
            link = tasks.create_task(calls.board.dial(launch.supervisor))
            while until not in self._notes:
                await asyncio.sleep(_POLL_S)
                with suppress(AnswerError):
                    self._notes = await calls.ask(SUPERVISOR, Meet(launch.unit.id, notes)) or {}
            link.cancel()

"""An instance whose engine takes the steps that it is given, on a thread of its own."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from kvferry.instance.instance import Instance
from kvferry.instance.settings import Launch
from kvferry.leases.actions import Fetch, Step
from kvferry.leases.stepped import Stepped
from kvferry.protocol.engine import Engine
from kvferry.protocol.keys import Key
from kvferry.protocol.roles import Action
from kvferry.protocol.streams import Blocks


class SteppingInstance(Instance):
    def __init__(self, launch: Launch, fingerprint: str, engine: Engine) -> None:
        self._engine = engine
        self._residents = Stepped(engine.capacity)
        self._steps = asyncio.Queue[Step]()  # holds one at most
        super().__init__(launch, fingerprint, self._residents, self._lend)

    def _perform(self, action: Action) -> None:
        match action:
            case Step():
                self._steps.put_nowait(action)
            case Fetch():
                self._tasks.create_task(self._fetch(action))

    async def _watch_engine(self) -> None:
        thread = ThreadPoolExecutor(1, "engine")
        while True:
            step = await self._steps.get()
            work = asyncio.wrap_future(thread.submit(self._engine.step, step.batch))
            await asyncio.wait([work], timeout=self._launch.instance.step_timeout_s)
            if not work.done():
                raise self._stuck()
            self._board.perform(self._residents.stepped(work.result(), time.monotonic()))

    async def _fetch(self, fetch: Fetch) -> None:
        count = 0

        async def write() -> None:
            nonlocal count
            async with aclosing(self._read(fetch.attempt, fetch.source, fetch.keys)) as blocks:
                async for data in blocks:
                    self._engine.memory.write(fetch.blocks[count], data)
                    count += 1
            await asyncio.sleep(self._engine.transfer_delay_s(count))

        failed = await self._copy(fetch.attempt, write())
        self._board.perform(self._residents.fetched(fetch.attempt, count, failed, time.monotonic()))

    async def _lend(self, keys: list[Key]) -> Blocks:
        blocks = self._residents.pool.pin_prefix(keys)
        try:
            for block in blocks:
                yield self._engine.memory.read(block)
        finally:
            self._residents.pool.unpin(blocks)

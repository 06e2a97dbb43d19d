"""An observer in a process of its own, where it can't slow or break the server."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 4 << 20
_START_S = 60.0
_RESTART_S = 5.0
_LAST_WORK_S = 3.0


class ObserverProcess:
    def __init__(self, name: str, *arguments: str) -> None:
        """`name` is a class, as `--observer` takes it, and the arguments are its own."""
        self.name = name
        self._arguments = arguments
        self._process: asyncio.subprocess.Process | None = None
        self._input: asyncio.StreamWriter | None = None

    def send(self, events: bytes) -> bool:
        """Returns whether they are on their way."""
        pipe = self._input
        if not pipe or pipe.is_closing() or pipe.transport.get_write_buffer_size() > _BACKLOG_BYTES:
            return False
        pipe.write(len(events).to_bytes(4) + events)
        return True

    async def start(self) -> None:
        """Raises `UsageError` if the observer can't be made."""
        log.info("Starting the observer %s", self.name)
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "kvferry.observe.observer_main", str(os.getpid())),
            *(self.name, *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the server, which then lets it finish.
        )
        assert process.stdout
        try:
            answer = await asyncio.wait_for(process.stdout.readline(), _START_S)
        except TimeoutError:
            process.kill()
            raise UsageError(f"The observer {self.name} wasn't made in {_START_S:g} s.") from None
        if answer != b"\n":
            why = answer.decode(errors="replace").strip()
            raise UsageError(why or f"The observer {self.name} ended as it was being made.")
        self._input = process.stdin

    async def keep(self) -> NoReturn:
        while True:
            assert self._process
            code, self._input = await self._process.wait(), None
            log.warning("The observer %s ended with code %d, and will restart", self.name, code)
            await asyncio.sleep(_RESTART_S)
            with suppress(UsageError, OSError):
                await self.start()

    async def close(self) -> None:
        if not self._process:
            return
        if self._input:
            self._input.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _LAST_WORK_S)
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

"""An observer in a process of its own, where it can't slow or break the server."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from kvferry.processes import ChildProcess, start_module
from kvferry.protocol.errors import UsageError
from kvferry.rpc.framing import frame, read_frame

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
        self._process: ChildProcess | None = None
        self._input: asyncio.StreamWriter | None = None
        self._is_ready = False

    def send(self, events: bytes) -> bool:
        """Returns whether they are on their way."""
        pipe = self._input if self._is_ready else None
        if not pipe or pipe.is_closing() or pipe.transport.get_write_buffer_size() > _BACKLOG_BYTES:
            return False
        pipe.write(frame(events))
        return True

    async def start(self) -> None:
        """Raises `UsageError` if the observer can't be made."""
        log.info("Starting the observer %s", self.name)
        self._process = start_module("kvferry.observe.observer_main", self.name, *self._arguments)
        reader, self._input = await asyncio.open_unix_connection(sock=self._process.socket)
        try:
            error = await asyncio.wait_for(read_frame(reader.readexactly), _START_S)
        except TimeoutError:
            self._process.kill()
            raise UsageError(f"The observer {self.name} wasn't made in {_START_S:g} s.") from None
        except (EOFError, ConnectionError):
            raise UsageError(f"The observer {self.name} ended as it was being made.") from None
        if error:
            raise UsageError(error.decode())
        self._is_ready = True

    async def keep(self) -> NoReturn:
        """Restarts the observer whenever it ends."""
        while True:
            assert self._process
            code = await self._process.wait()
            await self.close()
            log.warning("The observer %s ended with code %d, and will restart", self.name, code)
            await asyncio.sleep(_RESTART_S)
            with suppress(UsageError, OSError):
                await self.start()

    async def close(self) -> None:
        was_ready, self._is_ready = self._is_ready, False
        if self._input:
            self._input.close()
        if self._process:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _LAST_WORK_S if was_ready else 0)
            await asyncio.wrap_future(self._process.kill())

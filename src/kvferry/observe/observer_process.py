"""An observer in a process of its own, where it can't slow or break the server."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

from kvferry.config.plugins import load_user_class
from kvferry.observe.buffer import decode
from kvferry.observe.observer import GuardedObserver, Observer
from kvferry.processes import ChildProcess, follow_parent, start_module
from kvferry.protocol.errors import UsageError, blaming_input
from kvferry.rpc.framing import frame, read_frame, receive_frames

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 4 << 20
_START_S = 60.0
_RESTART_S = 5.0
_LAST_WORK_S = 3.0
_NICENESS = 10


class ObserverProcess:
    def __init__(self, name: str, *arguments: str) -> None:
        """`name` is a class, as `--observer` takes it, and the arguments are its own."""
        self.name = name
        self._arguments = arguments
        self._process: ChildProcess | None = None
        self._input: asyncio.StreamWriter | None = None
        self._is_ready = False

    def send(self, events: bytes) -> bool:
        """Returns False if it drops the events, because the observer is down or behind."""
        pipe = self._input if self._is_ready else None
        if not pipe or pipe.is_closing() or pipe.transport.get_write_buffer_size() > _BACKLOG_BYTES:
            return False
        pipe.write(frame(events))
        return True

    async def start(self) -> None:
        """Raises `UsageError` if the observer can't be made."""
        log.info("Starting the observer %s", self.name)
        self._process = start_module(__name__, self.name, *self._arguments)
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


def _main(name: str, *arguments: str) -> None:
    """Runs in the child. It sends the server an error or an empty frame, and then reads events."""
    server = follow_parent()
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {name.replace('%', '%%')}: %(message)s"
    )
    os.dup2(2, 1)  # What the observer prints goes to the server's log.
    try:
        kind = load_user_class("--observer", name, Observer, "kvferry.observe")
        with blaming_input(f"Can't make --observer {name}."):
            observer = kind(*arguments)
    except UsageError as error:
        server.sendall(frame(str(error).encode(errors="replace")))
        return
    server.sendall(frame(b""))
    os.nice(_NICENESS)
    guarded = GuardedObserver(observer)
    for batch in receive_frames(server):
        guarded.take(decode(batch))
        sys.stdout.flush()
    observer.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""An instance's process, seen from its parent."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from kvferry.instance.settings import Launch

log = logging.getLogger(__name__)

_LINES_KEPT = 20
_LAST_WORDS_WAIT_S = 1.0


class Child:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        Path(launch.folder).mkdir()
        self._process = subprocess.Popen(
            # -P keeps the working directory, which may hold anything, off the module path.
            [sys.executable, "-P", "-m", "kvferry.instance"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | launch.seat.environment,
            # In a group of its own it doesn't get the terminal's Ctrl-C. And if it is frozen when
            # we die, and so can't see its input close, POSIX sends the orphaned group SIGHUP.
            process_group=0,
        )
        self.pid = self._process.pid
        self._relay = asyncio.create_task(self._relay_output())
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(launch) + b"\n")
            self._process.stdin.flush()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    async def end(self) -> None:
        """An instance has nothing to save, so it is simply killed."""
        self._process.kill()
        await asyncio.to_thread(self._process.wait)
        await asyncio.wait([self._relay], timeout=_LAST_WORDS_WAIT_S)
        self._relay.cancel()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        shutil.rmtree(self.launch.folder, ignore_errors=True)

    async def _relay_output(self) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._process.stdout
        )
        try:
            while not reader.at_eof():
                with suppress(ValueError):  # a line too long to keep
                    if line := (await reader.readline()).decode(errors="replace").rstrip():
                        self.last_lines.append(line)
                        level = logging.WARNING if line.startswith("Warning: ") else logging.INFO
                        log.log(level, "%s: %s", self.launch.id, line.removeprefix("Warning: "))
        finally:
            transport.close()

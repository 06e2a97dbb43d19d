"""`--runtime local`: every process is a child of this one."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

import msgspec

from kvferry.protocol.addresses import LOOPBACK
from kvferry.runtime.launch import Launch
from kvferry.runtime.process import Process, Spot

_LAST_WORDS_WAIT_S = 1.0
_POLL_S = 0.05


class LocalRuntime:
    host = None
    gpus = None
    machines = 1

    async def spots(self) -> set[Spot]:
        return {Spot(LOOPBACK)}

    async def place(
        self, unit: list[Launch], cordons: Set[Spot], wait_for: Callable[[str], None]
    ) -> list[Process]:
        devices = [device for launch in unit for device in launch.seat.devices]
        while unit[0].role == "instance" and (
            closed := next((spot for spot in cordons if spot.covers(LOOPBACK, devices)), None)
        ):
            wait_for(f"{closed} is cordoned")
            await asyncio.sleep(_POLL_S)
        children: list[Process] = []
        try:
            for launch in unit:
                children.append(Child(launch))
        except OSError:
            await asyncio.gather(*(child.end() for child in children))
            raise
        return children

    async def lift(self, cordons: Set[Spot]) -> None:
        pass


class Child(Process):
    def __init__(self, launch: Launch) -> None:
        self._folder = Path(launch.folder)
        self._popen = subprocess.Popen(
            # -P keeps the working directory, which may hold anything, off the module path.
            [sys.executable, "-P", "-m", "kvferry.runtime", launch.role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | launch.seat.environment,
            # In a group of its own it doesn't get the terminal's Ctrl-C. And if it is frozen when
            # we die, and so can't see its input close, POSIX sends the orphaned group SIGHUP.
            process_group=0,
        )
        super().__init__(launch.id, launch.host or LOOPBACK, self._popen.pid, launch.seat.devices)
        self._relay = asyncio.create_task(self._relay_output())
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.write(msgspec.json.encode(launch) + b"\n")
            self._popen.stdin.flush()

    @property
    def ending(self) -> str | None:
        if (code := self.exit_code) is None:
            return None
        if code >= 0:
            return f"it exited with code {code}"
        with suppress(ValueError):
            return f"it was killed by {signal.Signals(-code).name}"
        return f"it was killed by signal {-code}"

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    async def end(self) -> None:
        self._popen.kill()
        await asyncio.to_thread(self._popen.wait)
        await asyncio.wait([self._relay], timeout=_LAST_WORDS_WAIT_S)
        self._relay.cancel()
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _relay_output(self) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._popen.stdout
        )
        try:
            while not reader.at_eof():
                with suppress(ValueError):  # a line too long to keep
                    self._hear(await reader.readline())
        finally:
            transport.close()

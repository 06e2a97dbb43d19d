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

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.runtime import Location, Process
from kvferry.rpc.addresses import LOOPBACK

_LAST_WORDS_WAIT_S = 1.0
_POLL_S = 0.05


class LocalRuntime:
    host = None
    gpus = None
    machines = 1

    async def locations(self) -> set[Location]:
        return {Location(LOOPBACK)}

    async def place(
        self, unit: list[ProcessSpec], cordons: Set[Location], wait_for: Callable[[str], None]
    ) -> list[Process]:
        devices = [device for spec in unit for device in spec.assignment.devices]
        while unit[0].role == "instance" and (
            closed := next(
                (location for location in cordons if location.covers(LOOPBACK, devices)), None
            )
        ):
            wait_for(f"{closed} is cordoned")
            await asyncio.sleep(_POLL_S)
        children: list[Process] = []
        try:
            for spec in unit:
                children.append(Child(spec))
        except OSError:
            await asyncio.gather(*(child.end() for child in children))
            raise
        return children

    async def lift(self, cordons: Set[Location]) -> None:
        pass


class Child(Process):
    def __init__(self, spec: ProcessSpec) -> None:
        self._folder = Path(spec.folder)
        self._popen = subprocess.Popen(
            # -P keeps the working directory, which may hold anything, off the module path.
            [sys.executable, "-P", "-m", "kvferry.launcher", spec.role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | spec.assignment.environment,
            # In a group of its own it doesn't get the terminal's Ctrl-C. And if it is frozen when
            # we die, and so can't see its input close, POSIX sends the orphaned group SIGHUP.
            process_group=0,
        )
        super().__init__(spec.id, spec.host or LOOPBACK, self._popen.pid, spec.assignment.devices)
        self._relay = asyncio.create_task(self._relay_output())
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.write(msgspec.json.encode(spec) + b"\n")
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

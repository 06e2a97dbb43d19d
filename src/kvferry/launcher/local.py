"""`--runtime local`: every process is a child of this one."""

import asyncio
import os
import shutil
from collections.abc import Callable, Set
from contextlib import suppress

import msgspec

from kvferry.launcher.roles import ProcessSpec
from kvferry.processes import start_module
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.framing import frame
from kvferry.supervisor.process import Location, Process


class LocalRuntime:
    host = None
    gpus = None
    machines = 1

    def __init__(self) -> None:
        self._lifted = asyncio.Event()

    async def locations(self) -> set[Location]:
        return {Location(LOOPBACK)}

    async def place(
        self, unit: list[ProcessSpec], cordons: Set[Location], on_waiting: Callable[[str], None]
    ) -> list[Process]:
        devices = [device for spec in unit for device in spec.assignment.devices]
        while unit[0].role == "instance" and (
            cordon := next((one for one in cordons if one.covers(LOOPBACK, devices)), None)
        ):
            self._lifted.clear()
            on_waiting(f"{cordon} is cordoned")
            await self._lifted.wait()
        children: list[Process] = []
        try:
            for spec in unit:
                children.append(LocalProcess(spec))
        except OSError:
            await asyncio.gather(*(child.end() for child in children))
            raise
        return children

    async def lift(self, cordons: Set[Location]) -> None:
        self._lifted.set()


class LocalProcess(Process):
    def __init__(self, spec: ProcessSpec) -> None:
        loop, rpc = asyncio.get_running_loop(), spec.config.rpc

        def on_line(line: str) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._log_line, line)

        environment = os.environ | spec.assignment.environment
        self._child = start_module(
            "kvferry.launcher", spec.role, environment=environment, on_line=on_line
        )
        super().__init__(spec.id, rpc.host or LOOPBACK, self._child.pid, spec.assignment.devices)
        self._folder = rpc.folder
        self._child.socket.setblocking(False)
        self._sending = asyncio.create_task(self._send(frame(msgspec.json.encode(spec))))

    async def wait(self) -> str:
        await self._child.wait()
        return str(self._child.ending)

    async def end(self) -> None:
        self._sending.cancel()
        await self._child.stop()
        self.exit_code = self._child.exit_code
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _send(self, spec: bytes) -> None:
        with suppress(ConnectionError):  # `wait` reports the death.
            await asyncio.get_running_loop().sock_sendall(self._child.socket, spec)

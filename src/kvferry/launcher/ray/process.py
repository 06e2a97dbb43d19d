"""An actor, seen from the supervisor."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from ray.exceptions import ActorUnavailableError, RayError

from kvferry.launcher.ray.nodes import ActorInfo
from kvferry.launcher.roles import ProcessSpec
from kvferry.supervisor.process import Process

_CLEAN_UP_WAIT_S = 0.5


class Actor(Process):
    def __init__(self, spec: ProcessSpec, handle: Any, info: ActorInfo) -> None:
        self._node_id, node, pid, gpus = info
        super().__init__(spec.id, node, pid, tuple(gpus) or spec.assignment.devices)
        self._spec = spec
        self._handle = handle

    def begin(
        self,
        kill: Callable[[], Awaitable[None]],
        on_silence: Callable[[str], None],
    ) -> None:
        """`kill` ends it, and frees what it was given."""
        self._kill, self._on_silence = kill, on_silence
        self._following = asyncio.create_task(self._follow())

    async def wait(self) -> str:
        return await asyncio.shield(self._following)

    async def end(self) -> None:
        self._following.cancel()
        try:
            with suppress(RayError):
                async with asyncio.timeout(_CLEAN_UP_WAIT_S):
                    await self._handle.remove_folder.remote()
        except TimeoutError:
            self._on_silence(self._node_id)
        await self._kill()

    async def _follow(self) -> str:
        try:
            await self._handle.begin.remote(msgspec.json.encode(self._spec))
            while self.exit_code is None:
                lines, self.exit_code = await self._handle.read_output.remote()
                for line in lines:
                    self._log_line(line.decode(errors="replace").rstrip())
            return f"it exited with code {self.exit_code}"
        except RayError as error:
            return f"Ray lost it: {cause_of(error)}"


def cause_of(error: Exception) -> str:
    """Ray's messages run to many lines, and end with the cause."""
    if isinstance(error, ActorUnavailableError):
        return "its process or its node is gone"
    last = (str(error).strip() or repr(error)).splitlines()[-1]
    return last.partition(" Some common causes")[0].strip().rstrip(".")[:300]

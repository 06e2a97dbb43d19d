"""An actor, seen from the supervisor."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from ray.exceptions import ActorUnavailableError, RayError

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.ray.nodes import ActorInfo
from kvferry.launcher.runtime import Process

_CLEARING_WAIT_S = 0.5


class Actor(Process):
    def __init__(self, spec: ProcessSpec, handle: Any, whereabouts: ActorInfo) -> None:
        self._node_id, node, pid, gpus = whereabouts
        super().__init__(spec.id, node, pid, tuple(gpus) or spec.assignment.devices)
        self._spec = spec
        self._handle = handle
        self._ending: str | None = None
        self._exit_code: int | None = None

    def begin(self, kill: Callable[[], Awaitable[None]], on_silence: Callable[[str], None]) -> None:
        """`kill` ends it, and frees what it was given."""
        self._kill, self._on_silence = kill, on_silence
        self._following = asyncio.create_task(self._follow())

    @property
    def ending(self) -> str | None:
        return self._ending

    @property
    def exit_code(self) -> int | None:
        return self._exit_code

    async def end(self) -> None:
        self._following.cancel()
        try:
            with suppress(RayError):
                async with asyncio.timeout(_CLEARING_WAIT_S):
                    await self._handle.clear_away.remote()
        except TimeoutError:
            self._on_silence(self._node_id)
        await self._kill()

    async def _follow(self) -> None:
        try:
            await self._handle.begin.remote(msgspec.json.encode(self._spec))
            while self._exit_code is None:
                lines, self._exit_code = await self._handle.news.remote()
                for line in lines:
                    self._hear(line)
            self._ending = f"it exited with code {self._exit_code}"
        except RayError as error:
            self._ending = f"Ray lost it: {cause_of(error)}"


def cause_of(error: Exception) -> str:
    """Ray's messages run to many lines, and end with the cause."""
    if isinstance(error, ActorUnavailableError):
        return "its process or its node is gone"
    last = (str(error).strip() or repr(error)).splitlines()[-1]
    return last.partition(" Some common causes")[0].strip().rstrip(".")[:300]

"""The actor that plays a role, on Ray's own event loop."""

import asyncio
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from dataclasses import replace
from math import ceil
from typing import Self

import msgspec
import ray

from kvferry.engines.cores import thread_limits
from kvferry.gateway.http.port import address_on
from kvferry.kv.transfer.rayrpc import BlockServer
from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.ray.nodes import ActorInfo
from kvferry.launcher.role_main import play
from kvferry.protocol.errors import UsageError

_LINES_BUFFERED = 1000
_POLL_S = 0.1
_POLLS_PER_CALL = 20


class RoleActor(BlockServer):
    def __new__(cls) -> Self:
        """Only the main thread may handle a signal, and Ray calls nothing else of ours on it."""
        actor = super().__new__(cls)
        signal.signal(signal.SIGTERM, actor._on_sigterm)
        return actor

    def __init__(self) -> None:
        self._spec: ProcessSpec | None = None
        self._lines: deque[bytes] = deque(maxlen=_LINES_BUFFERED)
        self._playing: asyncio.Task[int] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._terminated = asyncio.Event()

    async def whereabouts(self) -> ActorInfo:
        gpus = [f"cuda:{gpu}" for gpu in ray.get_gpu_ids()]
        node_id = ray.get_runtime_context().get_node_id()
        return ActorInfo(node_id, ray.util.get_node_ip_address(), os.getpid(), gpus)

    async def begin(self, spec: bytes) -> None:
        self._loop = asyncio.get_running_loop()
        folder = f"{tempfile.gettempdir()}/kvferry-{secrets.token_hex(6)}"
        self._spec = replace(msgspec.json.decode(spec, type=ProcessSpec), folder=folder)
        self._capture_output()
        self._playing = asyncio.create_task(play(self._spec, self._terminated, _settle_in))

    async def news(self) -> tuple[list[bytes], int | None]:
        """Waits for output, or for the role to fail with an exit code."""
        assert self._playing
        for _ in range(_POLLS_PER_CALL):  # Ray won't let an actor exit in the middle of a call.
            if not self._lines:
                await asyncio.wait([self._playing], timeout=_POLL_S)
        code = self._playing.result() if self._playing.done() else None
        await asyncio.sleep(0 if code is None else _POLL_S)  # Its last words are still in the pipe.
        return [self._lines.popleft() for _ in range(len(self._lines))], code

    async def clear_away(self) -> None:
        if self._spec:
            shutil.rmtree(self._spec.folder, ignore_errors=True)

    def _on_sigterm(self, *_: object) -> None:
        if not self._loop:
            os._exit(1)
        self._loop.call_soon_threadsafe(self._terminated.set)

    def _capture_output(self) -> None:
        source, sink = os.pipe()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(sink, stream.fileno())

        def keep() -> None:
            for line in os.fdopen(source, "rb"):
                self._lines.append(line)

        threading.Thread(target=keep, daemon=True).start()


def _settle_in(spec: ProcessSpec) -> ProcessSpec:
    """The launch, for the node and the GPUs that Ray has given it."""
    host, assignment, settings = ray.util.get_node_ip_address(), spec.assignment, spec.settings
    cluster, environment = (
        settings.cluster,
        assignment.environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
    )
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    if cluster.ray_address or cluster.cpus_per_instance:
        environment |= thread_limits(ceil(cluster.cpus_per_instance or 1), is_alone=False)
    os.environ.update(environment)
    if assignment.gpus:
        if len(ray.get_gpu_ids()) < assignment.gpus:
            raise UsageError(f"It needs {assignment.gpus} GPUs. Raise --gpus-per-instance.")
        sharers = max(assignment.sharers, int(1 / (cluster.gpus_per_instance or 1)))
        assignment = replace(
            assignment, devices=tuple(f"cuda:{n}" for n in range(assignment.gpus)), sharers=sharers
        )
    spec = replace(spec, assignment=assignment)
    if host == spec.host:
        return spec
    plan = spec.plan.on_this_node(with_weights=spec.role == "instance")
    server = replace(settings.server, host=address_on(host, settings.server.host))
    return replace(spec, host=host, plan=plan, settings=replace(settings, server=server))

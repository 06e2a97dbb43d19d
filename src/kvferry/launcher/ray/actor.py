"""The actor that runs a role, on Ray's own event loop."""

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
from functools import partial
from math import ceil
from typing import Self

import msgspec
import ray

from kvferry.engines.cores import thread_limits
from kvferry.engines.plan import DeviceAssignment
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.http.port import address_on
from kvferry.instance.config import InstanceConfig
from kvferry.kv.transfer.rayrpc import BlockServer
from kvferry.launcher.ray.nodes import ActorInfo
from kvferry.launcher.roles import ProcessSpec, RoleConfig, run_role
from kvferry.launcher.settings import RuntimeSettings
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
        self._folder = f"{tempfile.gettempdir()}/kvferry-{secrets.token_hex(6)}"
        self._lines: deque[bytes] = deque(maxlen=_LINES_BUFFERED)
        self._role: asyncio.Task[int] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._terminated = asyncio.Event()

    async def info(self) -> ActorInfo:
        gpus = [f"cuda:{gpu}" for gpu in ray.get_gpu_ids()]
        node_id = ray.get_runtime_context().get_node_id()
        return ActorInfo(node_id, ray.util.get_node_ip_address(), os.getpid(), gpus)

    async def begin(self, encoded: bytes) -> None:
        self._loop = asyncio.get_running_loop()
        self._capture_output()
        spec = msgspec.json.decode(encoded, type=ProcessSpec)
        for_this_node = partial(_for_this_node, spec.cluster, self._folder)
        self._role = asyncio.create_task(run_role(spec, self._terminated, for_this_node))

    async def read_output(self) -> tuple[list[bytes], int | None]:
        """Waits for output, or for the role to fail with an exit code."""
        assert self._role
        for _ in range(_POLLS_PER_CALL):  # Ray won't let an actor exit in the middle of a call.
            if not self._lines:
                await asyncio.wait([self._role], timeout=_POLL_S)
        code = self._role.result() if self._role.done() else None
        await asyncio.sleep(0 if code is None else _POLL_S)  # Its last lines are still in the pipe.
        return [self._lines.popleft() for _ in range(len(self._lines))], code

    async def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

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


def _for_this_node(settings: RuntimeSettings, folder: str, config: RoleConfig) -> RoleConfig:
    """Adapts a config to the node and the GPUs that Ray has given the actor."""
    host, edit = ray.util.get_node_ip_address(), msgspec.structs.replace
    is_elsewhere, environment = host != config.rpc.host, {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if isinstance(config, InstanceConfig):
        environment |= config.assignment.environment
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        config = edit(config, assignment=_with_rays_gpus(config.assignment, settings))
    if settings.ray_address or settings.cpus_per_instance:
        environment |= thread_limits(ceil(settings.cpus_per_instance or 1), is_alone=False)
    os.environ.update(environment)
    if is_elsewhere and isinstance(config, InstanceConfig):
        config = edit(config, plan=config.plan.on_this_node(with_weights=True))
    if is_elsewhere and isinstance(config, GatewayConfig):
        server = replace(config.server, host=address_on(host, config.server.host))
        config = edit(config, server=server, store_folder=None, is_elsewhere=True)
    return edit(config, rpc=replace(config.rpc, host=host, folder=folder))


def _with_rays_gpus(assignment: DeviceAssignment, settings: RuntimeSettings) -> DeviceAssignment:
    if not assignment.gpus:
        return assignment
    if len(ray.get_gpu_ids()) < assignment.gpus:
        raise UsageError(f"It needs {assignment.gpus} GPUs. Raise --gpus-per-instance.")
    sharers = max(assignment.sharers, int(1 / (settings.gpus_per_instance or 1)))
    devices = tuple(f"cuda:{n}" for n in range(assignment.gpus))
    return replace(assignment, devices=devices, sharers=sharers)

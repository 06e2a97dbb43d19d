"""Running one role in a process of its own, whether that is a child or a Ray actor."""

import asyncio
import logging
import textwrap
from collections.abc import Callable

from msgspec import Struct

from kvferry.engines.plan import DeviceAssignment
from kvferry.gateway.config import GatewayConfig
from kvferry.instance.config import InstanceConfig
from kvferry.launcher.settings import RuntimeSettings
from kvferry.protocol.errors import EngineError, PeerError, UsageError, first_of
from kvferry.scheduler.config import SchedulerConfig
from kvferry.supervisor.process import PREFIXES

log = logging.getLogger(__name__)

RoleConfig = InstanceConfig | GatewayConfig | SchedulerConfig


class ProcessSpec(Struct, frozen=True):
    config: RoleConfig
    index: int
    is_debug: bool
    cluster: RuntimeSettings
    """Its model's own."""

    @property
    def id(self) -> str:
        return self.config.rpc.id

    @property
    def role(self) -> str:
        return str(self.config.__struct_config__.tag)

    @property
    def assignment(self) -> DeviceAssignment:
        config = self.config
        return config.assignment if isinstance(config, InstanceConfig) else DeviceAssignment()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return textwrap.indent(super().format(record), PREFIXES.get(record.levelno, ""))


async def run_role(
    spec: ProcessSpec,
    terminated: asyncio.Event,
    for_this_node: Callable[[RoleConfig], RoleConfig] = lambda same: same,
) -> int:
    """Returns an exit code once the role has failed, and has logged why."""
    (handler := logging.StreamHandler()).setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("kvferry").setLevel(logging.DEBUG if spec.is_debug else logging.INFO)
    try:
        await _run(await asyncio.to_thread(for_this_node, spec.config), terminated)
    except Exception as group:
        error = first_of(group)
        if isinstance(error, UsageError | EngineError | PeerError):
            log.error("%s", error)
        else:
            log.error("The %s failed", spec.role, exc_info=error)
        return 2 if isinstance(error, UsageError | PeerError) else 1
    return 1


async def _run(config: RoleConfig, terminated: asyncio.Event) -> None:
    match config:  # Each role imports only what it needs, and so starts sooner.
        case InstanceConfig():
            from kvferry.instance.main import run_instance

            await run_instance(config, terminated)
        case GatewayConfig():
            from kvferry.gateway.main import run_gateway

            await run_gateway(config, terminated)
        case SchedulerConfig():
            from kvferry.scheduler.main import run_scheduler

            await run_scheduler(config)

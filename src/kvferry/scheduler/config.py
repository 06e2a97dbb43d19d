"""All that a scheduler's process is told."""

from msgspec import Struct

from kvferry.rpc.config import RpcConfig
from kvferry.scheduler.settings import SchedulerSettings


class SchedulerConfig(Struct, frozen=True, tag="scheduler"):
    rpc: RpcConfig
    policy: str
    scheduling: SchedulerSettings

from dataclasses import dataclass
from typing import Literal

from kvferry.engines.settings import EngineSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.instance.settings import InstanceSettings
from kvferry.ledger.settings import LedgerSettings
from kvferry.links.settings import LinkSettings
from kvferry.models.settings import ModelSettings
from kvferry.protocol.bounds import NonNegativeFloat, PositiveFloat, PositiveInt, Text
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.transfer.settings import TransferSettings


@dataclass(frozen=True)
class RuntimeSettings:
    instances: PositiveInt | None = None
    """How many instances to run. By default one for each GPU, or 2 on a CPU."""

    runtime: Literal["local"] = "local"
    """Where instances run. local is child processes on this machine."""

    startup_timeout_s: PositiveFloat = 1800.0
    """How long an instance may take to load."""

    shutdown_timeout_s: NonNegativeFloat = 30.0
    """How long streams get to finish after Ctrl-C or SIGTERM."""


@dataclass(frozen=True)
class LogSettings:
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    log_dir: Text | None = None
    """A folder for a copy of the log, which rotates."""

    records: Text | None = None
    """A file for a JSON line about each request, without its text, which `simulate` can replay."""


@dataclass(frozen=True)
class PolicySettings:
    policy: Text = "ferry"
    """ferry, llumnix, freeness, cache-aware, least-requests, shortest-queue, round-robin, or a
    class of your own as FILE.py:CLASS or MODULE:CLASS."""


@dataclass(frozen=True)
class ServeSettings:
    model: ModelSettings
    server: GatewaySettings
    cluster: RuntimeSettings
    engine: EngineSettings
    policy: PolicySettings
    scheduling: SchedulerSettings
    requests: LedgerSettings
    transfer: TransferSettings
    links: LinkSettings
    instance: InstanceSettings
    logging: LogSettings

from dataclasses import dataclass

from kvferry.config.bounds import PositiveFloat
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.events import Report
from kvferry.protocol.types import Unit
from kvferry.rpc.auth import Secret
from kvferry.rpc.settings import LinkSettings


@dataclass(frozen=True)
class InstanceSettings:
    step_timeout_s: PositiveFloat = 120.0
    """How long a step may take before its engine counts as stuck and is replaced."""


@dataclass(frozen=True)
class InstanceConfig:
    """An instance's place in its cluster."""

    id: str
    unit: Unit
    fingerprint: str
    secret: Secret
    host: str
    """Where it serves blocks."""
    device: str
    instance: InstanceSettings
    links: LinkSettings
    transfer: TransferSettings
    store: StoreSettings
    report: Report

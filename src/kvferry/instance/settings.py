from dataclasses import dataclass

from kvferry.links.settings import LinkSettings
from kvferry.protocol.bounds import PositiveFloat
from kvferry.protocol.events import Report
from kvferry.protocol.secret import Secret
from kvferry.protocol.terms import Unit
from kvferry.stores.settings import StoreSettings
from kvferry.transfer.settings import TransferSettings


@dataclass(frozen=True)
class InstanceSettings:
    step_timeout_s: PositiveFloat = 120.0
    """How long a step may take before its engine counts as stuck and is replaced."""


@dataclass(frozen=True)
class Post:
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

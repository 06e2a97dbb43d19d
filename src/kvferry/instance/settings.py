from dataclasses import dataclass

from kvferry.engines.plan import Plan, Seat
from kvferry.links.settings import LinkSettings
from kvferry.protocol.bounds import PositiveFloat
from kvferry.transfer.settings import TransferSettings


@dataclass(frozen=True)
class InstanceSettings:
    step_timeout_s: PositiveFloat = 120.0
    """How long a step may take before its engine counts as stuck and is replaced."""


@dataclass(frozen=True)
class Launch:
    """All that a new instance is told."""

    id: str
    folder: str
    """Its own, for sockets."""
    plan: Plan
    seat: Seat
    instance: InstanceSettings
    links: LinkSettings
    transfer: TransferSettings

    @property
    def socket_path(self) -> str:
        return f"{self.folder}/link"

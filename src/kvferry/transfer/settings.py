from dataclasses import dataclass
from typing import Literal

from kvferry.protocol.bounds import PositiveFloat


@dataclass(frozen=True)
class TransferSettings:
    migration_backend: Literal["auto", "tcp"] = "auto"
    """How blocks move between instances. auto is tcp, which is the only backend."""

    transfer_timeout_s: PositiveFloat = 2.0
    """How long a copy may stall before it is given up."""

from dataclasses import dataclass

from kvferry.protocol.bounds import PositiveFloat


@dataclass(frozen=True)
class LinkSettings:
    heartbeat_timeout_s: PositiveFloat = 5.0
    """How long a peer may be silent before its link is closed and its work goes elsewhere."""

from dataclasses import dataclass
from typing import Literal

from kvferry.config.bounds import PositiveFloat, Text


@dataclass(frozen=True)
class LinkSettings:
    heartbeat_timeout_s: PositiveFloat = 5.0
    """How long a peer may be silent before its link is closed and its requests are moved."""

    output_queue: Literal["zmq", "rayqueue"] = "zmq"
    """How tokens return to a gateway: zmq sends them directly, and rayqueue through a Ray actor."""

    cluster_secret_file: Text | None = None
    """A file, the same on every node, with the secret that internal ports require. By default the
    server generates one and passes it to its processes."""

"""Facts about the cluster, for its operator."""

from typing import Literal

from msgspec import Struct

EventKind = Literal[
    "start", "ready", "drain", "stop", "death", "failover", "scale", "wait", "cordon", "uncordon"
]


class Event(Struct, frozen=True, omit_defaults=True):
    time: str
    kind: EventKind
    instance: str
    """Or a gateway's or the scheduler's id, a unit, the cluster, or what is cordoned."""
    reason: str
    exit_code: int | None = None
    last_lines: tuple[str, ...] = ()

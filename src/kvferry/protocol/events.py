"""Facts about the cluster, for its operator."""

from typing import Literal

from msgspec import Struct

EventKind = Literal["start", "ready", "drain", "stop", "death"]


class Event(Struct, frozen=True, omit_defaults=True):
    time: str
    kind: EventKind
    instance: str
    reason: str
    exit_code: int | None = None
    last_lines: tuple[str, ...] = ()

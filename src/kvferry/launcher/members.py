"""The cluster as the supervisor knows it: its processes, and what has happened to them."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.launcher.runtime import Process
from kvferry.protocol.events import ClusterEvent, EventKind, Report
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import Reason

log = logging.getLogger(__name__)

_EVENTS_KEPT = 1000


@dataclass(eq=False)
class Member:
    """One life of an instance, a gateway or the scheduler."""

    spec: ProcessSpec
    process: Process | None = None
    waits_for: str | None = None
    """Why it has no process yet."""
    hello: Hello | None = None
    """The last that it has sent."""
    is_alive: bool = True
    is_linked: bool = False
    is_serving: bool = False
    is_cut_off: bool = False
    """An instance that the scheduler, or every gateway, has no link to."""
    url: str | None = None
    ready_at: float | None = None
    loaded_in_s: float = 0.0
    is_overdue: bool = False
    """It waits for room, or for an upstream that is down, and the rest go on without it."""
    follows_death: bool = False
    """The one that it replaces wasn't drained."""
    is_draining: bool = False
    is_failing_over: bool = False
    stranded_because: str | None = None
    emptied: asyncio.Event = field(default_factory=asyncio.Event)
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def node(self) -> str | None:
        return self.process.node if self.process else None

    @property
    def devices(self) -> tuple[str, ...]:
        return self.process.devices if self.process else ()

    @property
    def leaves_for(self) -> Reason | None:
        if self.is_failing_over:
            return Reason.FAILOVER
        return Reason.DRAIN if self.is_draining else None

    @property
    def state(self) -> str:
        if self.is_failing_over:
            return "broken"
        if self.ready_at and self.is_linked and not self.is_cut_off:
            return "draining" if self.is_draining else "ready"
        if (
            self.spec.assignment.upstream
            and not self.ready_at
            and (self.follows_death or self.is_overdue)
        ):
            return "down"
        has_ended = self.process and self.process.ending
        return "broken" if self.ready_at or has_ended else "starting"


class EventLog:
    def __init__(self, report: Report) -> None:
        self.recent: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)
        self._report = report

    def record(self, kind: EventKind, subject: str, reason: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._report(event := ClusterEvent(now, kind, subject, reason, **details))
        self.recent.append({k: v for k, v in msgspec.to_builtins(event).items() if k != "type"})
        level = logging.WARNING if kind in ("death", "failover", "wait") else logging.INFO
        log.log(level, "%s %s: %s", subject, kind, reason)

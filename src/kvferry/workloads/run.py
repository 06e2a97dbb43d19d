"""One workload played once."""

from dataclasses import dataclass, field

from kvferry.protocol.events import EventKind
from kvferry.workloads.records import Record


@dataclass(frozen=True, slots=True)
class Sample:
    """The cluster at one moment. An instance that is down has no entry."""

    time_s: float
    queued: int
    held: dict[int, float]
    waiting: dict[int, int]


@dataclass(frozen=True, slots=True)
class Crossing:
    """A migration, between instances by their index."""

    time_s: float
    source: int
    destination: int


@dataclass(frozen=True, slots=True)
class Happening:
    """A failure, or a change of the cluster's size."""

    time_s: float
    kind: EventKind
    reason: str


@dataclass(frozen=True)
class Run:
    records: list[Record]
    samples: list[Sample] = field(default_factory=list)
    crossings: list[Crossing] = field(default_factory=list)
    instance_seconds: float | None = None
    events: list[Happening] = field(default_factory=list)

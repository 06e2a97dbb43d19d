"""One workload played once."""

from dataclasses import dataclass, field

from kvferry.workloads.records import Record


@dataclass(frozen=True, slots=True)
class Sample:
    """The cluster at one moment. The tuples have an entry for each instance."""

    time_s: float
    queued: int
    held: tuple[float, ...]
    waiting: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Crossing:
    """A migration, between instances by their index."""

    time_s: float
    source: int
    destination: int


@dataclass(frozen=True)
class Run:
    records: list[Record]
    samples: list[Sample] = field(default_factory=list)
    crossings: list[Crossing] = field(default_factory=list)

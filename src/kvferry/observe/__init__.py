"""The public names for writing an observer of one's own. docs/operating.md describes them."""

from kvferry.observe.observer import Observer
from kvferry.protocol.events import (
    ClusterEvent,
    Event,
    FirstToken,
    Migration,
    Preemption,
    RequestEnded,
    Snapshot,
    StepTaken,
    StoreLookup,
    StoreUsed,
    StoreWriteDropped,
)

__all__ = [
    "ClusterEvent",
    "Event",
    "FirstToken",
    "Migration",
    "Observer",
    "Preemption",
    "RequestEnded",
    "Snapshot",
    "StepTaken",
    "StoreLookup",
    "StoreUsed",
    "StoreWriteDropped",
]

"""The public names for writing a policy of one's own. docs/scheduling.md describes them."""

from kvferry.protocol.types import Phase, Resident
from kvferry.scheduler.policies.base import Assign, Evict, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster, InstanceView

__all__ = [
    "Assign",
    "Cluster",
    "Evict",
    "InstanceView",
    "Move",
    "Phase",
    "Policy",
    "Queued",
    "Resident",
]

"""What a policy is: a small class that reads the cluster and yields decisions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.protocol.types import Resident
from kvferry.scheduler.cache.instance_cache import PrefixView
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import Cluster, InstanceView


@dataclass(frozen=True)
class Assign:
    queued: Queued
    to: InstanceView
    source: InstanceView | None = None
    """An instance to fetch the request's prefix from."""


@dataclass(frozen=True)
class Move:
    resident: Resident
    source: InstanceView
    to: InstanceView


@dataclass(frozen=True)
class Evict:
    """Preempt a request: it loses its blocks, and returns to the queue."""

    resident: Resident
    source: InstanceView


@dataclass(frozen=True)
class MovePrefix:
    """Move the KV of a conversation that is between turns."""

    prefix: PrefixView
    source: InstanceView
    to: InstanceView


class Policy(ABC):
    """Each decision takes effect before the generator resumes, so the view is never stale."""

    stays = False
    """Whether a request waits on its instance for blocks, and stays there when preempted."""
    paces_prefill = False
    """Whether instances cut prompts by time and compute short ones first, where they batch."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self.settings = settings

    @abstractmethod
    def place(self, cluster: Cluster, now: float) -> Iterable[Assign]:
        """Called whenever requests are queued and something has changed."""

    def rebalance(self, cluster: Cluster, now: float) -> Iterable[Move | MovePrefix | Evict]:
        """Called every 50 ms."""
        return ()

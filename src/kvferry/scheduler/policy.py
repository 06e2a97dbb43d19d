"""The policy: place by free room, and migrate off an instance that is about to run out."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvferry.protocol.messages import Resident
from kvferry.scheduler.view import Cluster, InstanceView, Queued


@dataclass(frozen=True)
class Assign:
    queued: Queued
    to: InstanceView


@dataclass(frozen=True)
class Move:
    resident: Resident
    source: InstanceView
    to: InstanceView


class Policy:
    """Each decision is booked before the generator resumes, so the view is never stale."""

    stays = False

    def place(self, cluster: Cluster, now: float) -> Iterator[Assign]:
        for queued in cluster.queue:
            if queued.alone:
                continue
            # A spare block for each request lets all of them grow for a block's worth of steps.
            fitting = [
                instance
                for instance in cluster.open_to(queued.gateway)
                if instance.fits(queued.tokens, spare_blocks=instance.requests)
            ]
            if not fitting:
                return
            yield Assign(queued, max(fitting, key=lambda instance: instance.room))

    def rebalance(self, cluster: Cluster, now: float) -> Iterator[Move]:
        for source in cluster.instances.values():
            if source.requests < 2 or source.room + source.leaving_blocks >= source.requests:
                continue
            resident = min(source.movable(), key=lambda r: r.tokens, default=None)
            to = resident and cluster.roomiest(resident.gateway, resident.tokens, source)
            if resident and to and to.fits(resident.tokens, spare_blocks=2 * (to.requests + 1)):
                yield Move(resident, source, to)

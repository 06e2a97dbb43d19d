"""Whether a request fits. Headroom is in the steps that all requests could then take."""

from collections.abc import Iterator
from itertools import chain, takewhile

from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster, InstanceView

ADMIT_STEPS = 16
"""What a request leaves its instance where no policy decides that."""
AMPLE_STEPS = 64
"""A policy that holds a request back despite this much has a reason other than memory."""

_PREFIX_HOLDERS = 8


def headroom(instance: InstanceView, steps: int) -> float:
    """In blocks. A request that is alone may fill its instance."""
    if not instance.requests:
        return 0
    return max(instance.margin, (instance.requests + 1) * steps / instance.capacity.block_size)


def _fits(queued: Queued, instance: InstanceView, steps: int) -> bool:
    if not instance.can_ever_fit(queued.tokens):
        return False
    return instance.fits(instance.unshared_tokens(queued), headroom(instance, steps))


def with_room(cluster: Cluster, queued: Queued, steps: int) -> Iterator[InstanceView]:
    roomy = takewhile(
        lambda one: one.room * one.capacity.block_size >= queued.tokens,
        cluster.by_room(queued.gateway),
    )
    candidates = chain(roomy, cluster.holding_prefix(queued, _PREFIX_HOLDERS))
    return (instance for instance in candidates if _fits(queued, instance, steps))

"""Keeps a conversation on the instance that has it in host memory, while memory is short.

Freed blocks would otherwise go to whichever turn is next, so most turns would change instance.
Each change evicts warm prefixes at one instance, and leaves as much memory unused at the other.
"""

from kvferry.scheduler.policies.ferry.held_turns import is_warm, may_wait
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster, InstanceView

SMALL_SHARE = 0.25
"""The first in an instance's line is passed only by requests of up to this share of its size."""

_HOLDERS = 4
_RECHECK_S = 1.0


class HostAffinity:
    def __init__(self) -> None:
        self._first: dict[InstanceView, Queued] = {}
        self._homes: dict[Queued, InstanceView | None] = {}
        self._recheck_at = 0.0

    def start_over(self, now: float) -> None:
        """The lines form again each time that the queue is gone through."""
        self._first = {}
        if now >= self._recheck_at:
            self._homes, self._recheck_at = {}, now + _RECHECK_S

    def home(self, queued: Queued, cluster: Cluster, now: float) -> InstanceView | None:
        """The instance that it may wait for."""
        if not (cluster.turn_gaps.warm_s and queued.earlier_tokens):
            return None
        if queued not in self._homes:
            self._homes[queued] = _find_home(queued, cluster, now)
        home = self._homes[queued]
        is_there = home and home.id in cluster.reach.get(queued.gateway, ()) and home.is_open
        return home if home and is_there and cluster.instances.get(home.id) is home else None

    def join(self, queued: Queued, home: InstanceView) -> None:
        self._first.setdefault(home, queued)

    def lets_in(self, queued: Queued, to: InstanceView) -> bool:
        first = self._first.get(to)
        return not first or queued.tokens <= SMALL_SHARE * first.tokens


def may_go(queued: Queued, home: InstanceView, to: InstanceView, warm_since: float) -> bool:
    """Another instance must have more to spare afterwards, or enough for any swaps."""
    if to is home:
        return True
    left = to.spare_tokens(warm_since) - queued.tokens
    evens_out = left > home.spare_tokens(warm_since) + 2 * queued.tokens
    return evens_out or left > to.capacity.blocks * to.capacity.block_size


def _find_home(queued: Queued, cluster: Cluster, now: float) -> InstanceView | None:
    holders = (
        instance
        for instance in cluster.holding_prefix(queued, _HOLDERS)
        if instance.capacity.host_blocks and instance.can_ever_fit(queued.tokens)
    )
    if not (home := max(holders, key=lambda one: one.cached_tokens(queued), default=None)):
        return None
    cached = home.cached_tokens(queued)
    saved_s = cluster.costs.prefill_s(0, cached)
    return home if is_warm(queued, cached) and may_wait(queued, saved_s, cluster, now) else None

"""Moves a warm prefix that is about to be evicted to an instance that holds staler ones."""

from collections.abc import Iterator

from kvferry.scheduler.policies.base import MovePrefix
from kvferry.scheduler.view import Cluster

MARGIN = 0.03
"""The share of an instance's blocks that is kept spare, for its conversations to grow into."""


def balance_cache(cluster: Cluster, warm_since: float) -> Iterator[MovePrefix]:
    spare = {
        i: i.spare_tokens(warm_since) - MARGIN * i.capacity.blocks * i.capacity.block_size
        for i in cluster.open()
        if i.capacity.moves_blocks and not (i.serving or i.fetching)
    }
    by_spare = sorted(spare, key=spare.__getitem__)
    for source, to in zip(by_spare, reversed(by_spare), strict=True):
        if spare[source] >= 0 or spare[to] <= 0:
            return
        movable = [
            prefix
            for prefix in source.cache.idle.values()
            if prefix.idle_since > warm_since
            and not prefix.moves_tried
            and prefix.tokens <= spare[to]
            and to.fits(prefix.tokens + 1, to.requests)
        ]
        if movable:
            yield MovePrefix(max(movable, key=lambda prefix: prefix.own_tokens), source, to)

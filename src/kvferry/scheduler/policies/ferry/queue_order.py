"""The order in which the queue is served."""

from itertools import filterfalse, islice

from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster

SIZE_BIAS = 0.3
BACKLOG_S = 25.0
"""The queue is served by wait / size ** SIZE_BIAS; past this, a second counts the same for all."""
WINDOW = 256
"""How much of the queue is looked at."""

_HOLDERS = 8


class QueueOrder:
    def __init__(self) -> None:
        self._head_starts: dict[Queued, float] = {}

    def of(self, cluster: Cluster, held: set[Queued], now: float) -> list[Queued]:
        """Interrupted streams go first. A small request gains on a large one, but only so far."""
        window = list(islice(filterfalse(held.__contains__, cluster.queue), WINDOW))
        if len(window) < 2:
            return window
        known = self._head_starts
        starts = {q: known[q] if q in known else _head_start_s(q, cluster) for q in window}
        self._head_starts = starts
        # A request will hold more than its prompt. What the running ones hold is the best guess.
        typical = max(0, cluster.totals.taken_tokens) / max(1, cluster.totals.requests)

        def turn(queued: Queued) -> tuple[int, bool, float]:
            waited_s = now - queued.arrival
            discount = 1 - ((typical + 1) / (typical + queued.tokens)) ** SIZE_BIAS
            rank = min(waited_s, BACKLOG_S) * discount - (waited_s + starts[queued])
            return queued.priority, not queued.has_output, rank

        return sorted(window, key=turn)


def _head_start_s(queued: Queued, cluster: Cluster) -> float:
    """How long its prefix had been idle when it came. The longest idle is evicted first."""
    if not (cluster.turn_gaps.warm_s and queued.earlier_tokens):
        return 0.0
    found = (one.cache.extended_by(queued) for one in cluster.holding_prefix(queued, _HOLDERS))
    since = max((prefix.idle_since for prefix in found if prefix), default=queued.arrival)
    return min(max(0.0, queued.arrival - since), cluster.turn_gaps.warm_s)

"""Keeps a cluster from thrashing when its conversations outgrow its memory.

A *cold* turn has to compute much of its prompt. If it evicts a warm prefix to do so, that
conversation's next turn is cold too. So once conversations do come back cold, such turns are
admitted in order, at a rate that leaves most of the cluster's time to the warm ones.
"""

import math

from kvferry.scheduler.policies.ferry.cost import Option
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster

COLD_SHARE = 0.25
"""A turn is cold if it computes more than this share of its prompt."""
TIME_SHARE = 1 / 3
"""The share of the cluster's time that cold turns may take, while they evict warm prefixes."""
BURST = 0.5
"""They may run ahead of that by this share of the time for which a prefix stays warm."""
LONGEST_HOLD_S = 240.0

_SHARE_OF_TIMEOUT = 0.7
_RECHECK_S = 1.0


class ColdTurns:
    def __init__(self) -> None:
        self._held: set[Queued] = set()
        self._recheck_at = 0.0
        self._busy_until = 0.0
        self._lost_at = -math.inf
        """When a conversation last came back to find its prefix evicted."""

    def still_held(self, now: float) -> set[Queued]:
        """Those that needn't be looked at yet."""
        if self._held and now >= self._recheck_at:
            self._held, self._recheck_at = set(), now + _RECHECK_S
        return self._held

    def admits(self, queued: Queued, option: Option, cluster: Cluster, now: float) -> bool:
        if option.computed_tokens <= COLD_SHARE * queued.tokens:
            return True
        cached, warm_s = queued.tokens - option.computed_tokens, cluster.turn_gaps.warm_s
        if min(queued.earlier_tokens, queued.tokens) - cached > COLD_SHARE * queued.tokens:
            self._lost_at = now
        if now - self._lost_at > warm_s:
            return True
        is_its_turn = not self._held and self._busy_until - now < BURST * warm_s
        if option.evicts_warm and not is_its_turn and _may_wait(queued, now):
            self._held.add(queued)
            return False
        if option.evicts_warm or self._held:
            rate = TIME_SHARE * len(cluster.instances)
            self._busy_until = max(self._busy_until, now) + option.prefill_s / rate
        return True


def _may_wait(queued: Queued, now: float) -> bool:
    longest_s = min(LONGEST_HOLD_S, _SHARE_OF_TIMEOUT * queued.timeout_s)
    return not queued.has_output and queued.priority >= 0 and now - queued.arrival < longest_s

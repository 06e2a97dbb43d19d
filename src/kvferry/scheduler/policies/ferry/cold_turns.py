"""Keeps a cluster from thrashing when its conversations outgrow its memory.

A *cold* turn has to compute much of its prompt, and would evict a warm prefix to do so. That
conversation's next turn is then cold too. So cold turns are admitted in order, at a rate that
leaves most of the cluster's time to the warm ones.
"""

from kvferry.scheduler.policies.ferry.cost import Option
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster

COLD_SHARE = 0.25
"""Of a prompt's tokens."""
TIME_SHARE = 0.33
"""Of the cluster's time, what cold turns may take while they evict warm prefixes."""
BURST = 0.5
LONGEST_HOLD_S = 240.0
_SHARE_OF_TIMEOUT = 0.8
_RECHECK_S = 0.25


class ColdTurns:
    def __init__(self) -> None:
        self._held: set[Queued] = set()
        self._busy_until = 0.0
        self._recheck_at = 0.0

    def still_held(self, cluster: Cluster, now: float) -> set[Queued]:
        """Those that needn't be looked at yet."""
        if self._held and now >= self._recheck_at:
            self._held, self._recheck_at = set(), now + _RECHECK_S
        return self._held

    def admits(self, queued: Queued, option: Option, cluster: Cluster, now: float) -> bool:
        if option.computed_tokens <= COLD_SHARE * queued.tokens:
            return True
        is_turn = not self._held and self._busy_until - now < BURST * cluster.turn_gaps.warm_s
        is_overdue = now - queued.arrival > min(
            LONGEST_HOLD_S, _SHARE_OF_TIMEOUT * queued.timeout_s
        )
        may_wait = not (queued.has_output or queued.priority < 0 or is_overdue)
        if option.evicts_warm and may_wait and not is_turn:
            self._held.add(queued)
            return False
        if option.evicts_warm or self._held:
            rate = TIME_SHARE * len(cluster.instances)
            self._busy_until = max(self._busy_until, now) + option.prefill_s / rate
        return True

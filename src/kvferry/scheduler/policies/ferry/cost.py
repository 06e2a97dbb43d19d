"""What it would cost to run a request on an instance, in seconds."""

from typing import NamedTuple

from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import InstanceView

DECODE_STEPS = 30
"""How many of the steps that a request slows down are weighed against its wait."""
FETCH_WEIGHT = 1.0
EVICT_WEIGHT = 3.0
STALL_WEIGHT = 1.0


class Option(NamedTuple):
    cost_s: float
    to: InstanceView
    source: InstanceView | None
    computed_tokens: int
    prefill_s: float
    evicts_warm: bool


def weigh(
    queued: Queued, to: InstanceView, source: InstanceView | None, warm_since: float | None
) -> Option:
    """`source` has the longest prefix. Those used since `warm_since` are likely to be needed."""
    costs, tokens, local = to.costs, queued.tokens, to.cached_tokens(queued)
    swap_s = costs.swap_s(local - to.device_tokens(queued)) if to.capacity.host_blocks else 0
    ways: list[tuple[float, float, int, InstanceView | None]] = [
        (costs.prefill_s(local, tokens), 0.0, local, None)
    ]
    if source and to.capacity.moves_blocks and (there := source.cached_tokens(queued)) > local:
        sharers = 1 + source.serving + len(to.fetching)
        copy_s = FETCH_WEIGHT * sharers * costs.fetch_s(there - local)
        ways.append((costs.prefill_s(there, tokens), copy_s, there, source))
    stored = min(queued.earlier_tokens, tokens - 1)
    if stored > local and (load_s := costs.store_s(stored - local)) is not None:
        ways.append((costs.prefill_s(stored, tokens), load_s, stored, None))
    # A prefill holds up the whole batch, and a copy only its own request.
    stalled = 1 + STALL_WEIGHT * to.requests
    prefill_s, copy_s, cached, source = min(ways, key=lambda way: way[0] * stalled + way[1])

    context = to.totals().taken_tokens + to.requests * tokens
    decode_s = DECODE_STEPS * (costs.decode_s(context) - costs.decode_s(0))
    evicted = 0
    if warm_since is not None:
        evicted = max(0, min(tokens - local, tokens - local - to.spare_tokens(warm_since)))
    evicted_s = EVICT_WEIGHT * costs.prefill_s(tokens - evicted, tokens)
    cost_s = copy_s + to.prefill_s() + (prefill_s + swap_s) * stalled + decode_s + evicted_s
    return Option(cost_s, to, source, tokens - cached, prefill_s, evicted > 0)

"""Cuts prefill by time, so that a long prompt doesn't stall the streams beside it."""

import math

from kvferry.instance.batching.cost_meter import LEAST_PREFILL
from kvferry.instance.batching.sequence import Sequence
from kvferry.protocol.costs import Costs

PREFILL_S = 0.2
"""How long a step's prefill takes, beside streams."""
LEAST_PER_DECODE, MOST_PER_DECODE = 3, 6
"""Its bounds, in times the step's decoding. Less would slow prompts much, and more gains little."""
_UNNOTICED_S = 0.1
_PATIENCE = 2.0
"""A prompt lets shorter ones pass, for up to this many times its own prefill."""


def prefill_budget_s(costs: Costs, decoding_context: int) -> float:
    """With no stream to stall, or nothing measured yet, there is no limit."""
    if not (decoding_context and costs.decode and costs.prefill):
        return math.inf
    decode_s = costs.decode_s(decoding_context)
    return max(
        _UNNOTICED_S, LEAST_PER_DECODE * decode_s, min(PREFILL_S, MOST_PER_DECODE * decode_s)
    )


def tokens_within(costs: Costs, start: int, most: int, budget_s: float) -> int:
    if (needed_s := costs.prefill_s(start, start + most)) <= budget_s:
        return most
    return min(most, max(LEAST_PREFILL, int(most * budget_s / needed_s)))


def prefill_turn(costs: Costs, sequence: Sequence) -> tuple[int, float]:
    """Lower goes first."""
    if not sequence.is_paced:
        return sequence.rank()
    table = sequence.table
    left_s = costs.prefill_s(table.computed, len(table.tokens))
    return sequence.priority, sequence.run_at + _PATIENCE * left_s

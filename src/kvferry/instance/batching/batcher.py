"""The batcher. A step is `preempt`, `schedule`, the engine's work, and `complete`."""

from collections import Counter
from functools import partial
from itertools import chain

from msgspec.structs import replace

from kvferry.engines.step_engine import Chunk, StepOutput
from kvferry.instance.batching.local_queue import LocalQueue
from kvferry.instance.batching.pacing import prefill_budget_s, prefill_turn, tokens_within
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.types import Capacity, Phase


class Batcher(LocalQueue):
    def __init__(self, pool: DevicePool, capacity: Capacity) -> None:
        super().__init__(pool, capacity)
        self._in_step: dict[Sequence, Chunk] = {}
        self._pinned_for_step: list[int] = []
        self.is_prefilling = False

    @property
    def is_stepping(self) -> bool:
        return bool(self._in_step)

    def remove(self, sequence: Sequence) -> None:
        """Its share of a step in flight is discarded."""
        super().remove(sequence)
        if chunk := self._in_step.get(sequence):
            # The engine is still writing to these, so nobody else may be given them yet.
            entries = (entry for group in chunk.groups for entry in group.values())
            blocks = list(chain(chunk.blocks, *entries))
            self._pool.pin(blocks)
            self._pinned_for_step += blocks

    def schedule(self) -> dict[Sequence, Chunk]:
        """Begin a step. Its budget goes to decoding, then to prefill, and then to drafts."""
        self.admit_waiting()
        step = self._in_step
        prefilling = []
        for sequence in self.running[: self._capacity.max_sequences]:
            table = sequence.table
            if sequence in self._outgrown:
                continue
            if table.computed + 1 < len(table.tokens):
                prefilling.append(sequence)
            else:
                step[sequence] = _chunk(sequence, 1)
        self.is_prefilling = bool(prefilling)
        budget = self._capacity.max_step_tokens - len(step)
        if prefilling:
            budget = self._schedule_prefill(prefilling, budget)
        if lookahead := self._capacity.lookahead_tokens:
            for sequence, chunk in step.items():
                if chunk.samples and (draft := sequence.draft(min(lookahead, budget))):
                    step[sequence] = replace(chunk, draft=draft)
                    budget -= len(draft)
        return step

    def _schedule_prefill(self, prefilling: list[Sequence], budget: int) -> int:
        """Returns the tokens that are left of the budget."""
        step, costs = self._in_step, self.meter.costs
        # Another tenant's request may come at any moment, and would wait for the whole step.
        is_shared = any(sequence.tenant for sequence in prefilling)
        budget_s = prefill_budget_s(costs, is_decoding=bool(step) or is_shared)
        prefilling.sort(key=partial(prefill_turn, costs))
        for sequence in _lightest_tenant_first(prefilling) if is_shared else prefilling:
            if budget <= 0 or budget_s <= 0:
                break
            table = sequence.table
            if not sequence.started:
                # A neighbour may have computed the same prefix since its admission.
                table.reuse_cached()
            count = wanted = min(budget, len(table.tokens) - table.computed)
            if sequence.is_paced:
                count = tokens_within(costs, table.computed, wanted, budget_s)
                spent_s = costs.prefill_s(table.computed, table.computed + count)
                budget_s = budget_s - spent_s if count == wanted else 0
            step[sequence] = chunk = _chunk(sequence, count)
            budget -= chunk.end - chunk.start
        return budget

    def complete(self, outputs: list[StepOutput]) -> list[tuple[Sequence, StepOutput]]:
        """End the step, and return who drew what. The caller removes what has ended."""
        step, self._in_step = self._in_step, {}
        self._pool.unpin(self._pinned_for_step)
        self._pinned_for_step = []
        results = []
        for (sequence, chunk), new in zip(step.items(), outputs, strict=True):
            if sequence.phase is not Phase.RUNNING:
                continue
            table = sequence.table
            results.append((sequence, new))
            if new.tokens:
                table.append(new.tokens)
            else:
                table.advance(chunk.end)
            if chunk.draft:
                table.trim()
            if table.missing_blocks:
                self._outgrown.append(sequence)
        return results


def _lightest_tenant_first(prefilling: list[Sequence]) -> list[Sequence]:
    """The scheduler has kept each to its share. Here, one tenant's backlog holds no other up."""
    left = Counter[str]()
    for sequence in prefilling:
        left[sequence.tenant] += len(sequence.table.tokens) - sequence.table.computed
    return sorted(prefilling, key=lambda sequence: (sequence.priority, left[sequence.tenant]))


def _chunk(sequence: Sequence, count: int) -> Chunk:
    table = sequence.table
    end, groups = table.next_chunk(count)
    return Chunk(
        table.tokens,
        table.computed,
        end,
        table.blocks,
        sequence.prompt_tokens,
        sequence.sampling,
        sequence.grammar_state,
        groups=groups,
        filled=table.filled,
        adapter=sequence.adapter_weights,
    )

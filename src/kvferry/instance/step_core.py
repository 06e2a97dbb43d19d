"""The core for an engine that computes the batches that it is given, in blocks that we assign."""

from collections.abc import Callable
from functools import partial

from kvferry.engines.step_engine import AdapterWeights, GrammarState, StepOutput
from kvferry.instance.actions import STORE, BackgroundSwaps, Compile, Fetch, LoadLora, Step, Swaps
from kvferry.instance.batching.adapter_slots import AdapterSlots
from kvferry.instance.batching.batcher import Batcher
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Wanted
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.instance.core import InstanceCore
from kvferry.protocol.actions import Action
from kvferry.protocol.errors import Failure
from kvferry.protocol.types import Capacity, Phase


class StepCore(InstanceCore):
    def __init__(self, capacity: Capacity) -> None:
        pool = DevicePool(capacity.blocks, capacity.block_size, capacity.host_blocks)
        self.batcher = Batcher(pool, capacity)
        super().__init__(capacity, pool, self.batcher)
        self._swapping_in: list[Sequence] = []
        self._swaps_ordered = 0
        self._preempts_after: int | None = None
        self._adapters = AdapterSlots(capacity.max_loras)
        self._awaiting_adapter: dict[Sequence, Callable[[], None]] = {}
        """With what each does once it has its adapter's weights."""

    def stepped(self, outputs: list[StepOutput], now: float) -> list[Action]:
        self._now = now
        self.reporter.count_steps(max(len(new.tokens) for new in outputs) or 1)
        if self.batcher.is_prefilling:
            self.reporter.report_soon()
        deltas = []
        for sequence, new in self.batcher.complete(outputs):
            if new.error:
                self._fail(sequence, Failure("engine_refused", new.error))
            elif new.tokens:
                delta = sequence.delta(new.tokens, sequence.finish(), new.logprobs, now)
                deltas.append((sequence, delta))
            else:
                self._note_prefill(sequence, sequence.table.computed)
        self._deliver(deltas, now)
        return self._advance_and_flush(now)

    def fetched(self, attempt: int, count: int, failed: bool, now: float) -> list[Action]:
        """A fetch is over, and the first `count` of its blocks have arrived."""
        computed = self._fetches[attempt].wanted[count - 1].computed if count else 0
        return self._end_fetch(attempt, computed, count, failed, now)

    def swapped(self, now: float) -> list[Action]:
        """The oldest `BackgroundSwaps` are done."""
        self.pool.end_background_swaps()
        waiting, self._swapping_in = self._swapping_in, []
        for sequence in waiting:
            if sequence.phase is Phase.ARRIVING:
                self._enqueue(sequence)
        self.reporter.report_soon()
        return self._advance_and_flush(now)

    def awaits_grammar(self, attempt: int) -> bool:
        """It may have been stopped or released since it asked for one."""
        return attempt in self.sequences and self.sequences[attempt].phase is Phase.ARRIVING

    def compiled(self, attempt: int, grammar_state: GrammarState, now: float) -> list[Action]:
        if self.awaits_grammar(attempt):
            self.sequences[attempt].grammar_state = grammar_state
            self._enqueue(self.sequences[attempt])
        return self._advance_and_flush(now)

    def adapter_loaded(self, digest: str, weights: AdapterWeights, now: float) -> list[Action]:
        self._adapters.fill(digest, weights)
        self.reporter.note_adapters(self._adapters.loaded)
        return self._advance_and_flush(now)

    def adapter_failed(self, digest: str, why: str, now: float) -> list[Action]:
        for sequence in self._adapters.abandon(digest):
            del self._awaiting_adapter[sequence]
            if sequence in self._leases:  # It is running elsewhere, and can stay there.
                self._refuse(sequence)
            else:
                self._fail(sequence, Failure("engine_failed", why))
        return self._advance_and_flush(now)

    def _awaits_adapter(self, sequence: Sequence, then: Callable[[], None]) -> bool:
        if not sequence.adapter or sequence.adapter_weights or sequence.importing:
            return False
        self._adapters.claim(sequence, sequence.adapter)
        self._awaiting_adapter[sequence] = then
        return True

    def _serve_adapters(self) -> bool:
        """Returns whether any sequence has gone on."""
        if to_load := self._adapters.assign():
            self._actions += map(LoadLora, to_load)
            self.reporter.note_adapters(self._adapters.loaded)
        awaiting = {s: go for s, go in self._awaiting_adapter.items() if s.phase is Phase.ARRIVING}
        self._awaiting_adapter = {s: go for s, go in awaiting.items() if not s.adapter_weights}
        ready = [go for sequence, go in awaiting.items() if sequence.adapter_weights]
        for go in ready:
            go()
        return bool(ready)

    def _fetch(self, sequence: Sequence, source: str | None, computed: int | None = None) -> None:
        """The adapter comes first, so that a migration stops its source only once it is here."""
        fetch = partial(super()._fetch, sequence, source, computed)
        if not self._awaits_adapter(sequence, fetch):
            fetch()

    def _enqueue(self, sequence: Sequence) -> None:
        if self._awaits_adapter(sequence, partial(self._enqueue, sequence)):
            return  # It gave its slot up when it was preempted.
        if (grammar := sequence.sampling.grammar) and sequence.grammar_state is None:
            output = sequence.table.tokens[sequence.prompt_tokens :]
            self._actions.append(Compile(sequence.attempt, grammar, output))
        elif sequence.awaited_swaps > self.pool.swaps_done:
            self._swapping_in.append(sequence)
        else:
            super()._enqueue(sequence)

    def _wanted(self, sequence: Sequence, source: str) -> list[Wanted]:
        # Only a stopped source has hashed its last, partly filled block.
        return sequence.table.wanted(tail=source != STORE and sequence not in self._leases)

    def _fetch_action(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> Action:
        return Fetch(
            sequence.attempt, source, [w.block_hash for w in wanted], [w.block for w in wanted]
        )

    def _advance(self) -> None:
        pool = self.pool
        self._begin_step()
        while self._adapters.is_claimed and self._serve_adapters():
            self._begin_step()
        if new := pool.swaps_begun - self._swaps_ordered:
            self._actions[:0] = map(BackgroundSwaps, list(pool.background)[-new:])
            self._swaps_ordered += new
        if pool.swaps:
            self._actions.insert(0, Swaps(pool.swaps))
            pool.swaps = []

    def _preempt(self) -> None:
        """Swaps that are under way hold blocks, of sequences that can't be preempted yet."""
        if self.batcher.shortfall > 0 and self._preempts_after is None:
            self._preempts_after = self.pool.swaps_begun
        if self.pool.swaps_done >= (self._preempts_after or 0):
            self._preempts_after = None
            super()._preempt()

    def _begin_step(self) -> None:
        if self.batcher.is_stepping or self.pool.swaps_done < self.pool.steps_await:
            return
        self._preempt()
        step = self.batcher.schedule()
        for sequence, chunk in step.items():
            if not sequence.started:
                self._start(sequence, chunk.start)
        if step:
            self._actions.append(Step(list(step.values())))

"""The local queue for an engine that batches by itself: a running sequence is a job there.

The blocks are a model of the engine's own. They decide admission and preemption by the same rules
as for any engine, and tell the scheduler which prefixes it is likely to hold.
"""

from collections.abc import Callable

from msgspec.structs import replace

from kvferry.engines.stream_engine import Job, Produced
from kvferry.instance.batching.local_queue import LocalQueue
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.actions import Action
from kvferry.protocol.costs import attention_pairs
from kvferry.protocol.types import Capacity, Delta, FinishReason, Phase


class StartJob(Action, frozen=True):
    """Have the engine generate, and pass its events to `StreamCore.on_job_events`."""

    job: Job


class AbortJob(Action, frozen=True):
    job: Job


class JobQueue(LocalQueue):
    def __init__(self, pool: DevicePool, capacity: Capacity, act: Callable[[Action], None]) -> None:
        super().__init__(pool, capacity)
        self.sequence_of: dict[Job, Sequence] = {}
        self._job_of: dict[Sequence, Job] = {}
        self._act = act
        self._prefilled_at = 0.0
        """When a prompt last got its first token."""

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        if sequence.phase is Phase.RUNNING:
            self.begin(sequence)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        self._abort(sequence)

    def begin(self, sequence: Sequence) -> None:
        """Start a job from the tokens so far, in place of any earlier one."""
        self._abort(sequence)
        table = sequence.table
        job = Job(
            table.root,
            list(table.tokens),
            sequence.prompt_tokens,
            sequence.sampling,
            sequence.trace,
            known_tokens=table.computed,
            is_repeat=sequence.started,
            adapter=sequence.adapter,
        )
        self._job_of[sequence], self.sequence_of[job] = job, sequence
        self._act(StartJob(job))

    def take(self, sequence: Sequence, produced: Produced, now: float) -> Delta:
        """Accept tokens up to the sequence's end, which the engine may not have noticed."""
        table = sequence.table
        before = len(table.tokens)
        if produced.embedding:  # It leaves no KV, so its blocks get no hashes.
            self._note_time(sequence, before, now)
            delta = sequence.delta([], produced.finish, None, now)
            return replace(delta, embedding=produced.embedding)
        finish: FinishReason | None = None
        for token in produced.tokens:
            table.tokens.append(token)
            if finish := sequence.finish():
                break
        slots = len(table.blocks) * self._capacity.block_size
        table.advance(min(len(table.tokens) - 1, slots))
        if table.missing_blocks and sequence not in self._outgrown:
            self._outgrown.append(sequence)
        tokens = table.tokens[before:]
        self._note_time(sequence, before, now)
        logprobs = produced.logprobs and produced.logprobs[: len(tokens)]
        return sequence.delta(tokens, finish or produced.finish, logprobs, now)

    def _note_time(self, sequence: Sequence, before: int, now: float) -> None:
        """The engine doesn't show its steps, so the waits for tokens stand in for them."""
        duration_s = now - sequence.progress_at
        if sequence.prefill_tokens:
            self._time_prompt(sequence, before, now)
            self.meter.note_prefill([(before - sequence.prefill_tokens, before)], duration_s)
            sequence.prefill_tokens = 0
        elif sequence is self.running[0] and (steps := len(sequence.table.tokens) - before):
            context = sum(len(one.table.tokens) for one in self.running)
            self.meter.note_decode(context, duration_s / steps)
            is_prefilling = any(one.prefill_tokens or not one.started for one in self.running)
            if not is_prefilling and sequence.progress_at >= self._prefilled_at:
                self.meter.timer.add(steps, duration_s, len(self.running), context, 0)

    def _time_prompt(self, sequence: Sequence, end: int, now: float) -> None:
        """The time that it spent behind other prompts has been counted for those."""
        duration_s, self._prefilled_at = now - max(sequence.progress_at, self._prefilled_at), now
        known = job.known_tokens if (job := self._job_of.get(sequence)) else 0
        start = min(end - 1, max(known, end - sequence.prefill_tokens))
        pairs = max(1, attention_pairs(start, end))
        self.meter.timer.add(1, duration_s, end - start + len(self.running) - 1, start, pairs)

    def _abort(self, sequence: Sequence) -> None:
        if job := self._job_of.pop(sequence, None):
            del self.sequence_of[job]
            self._act(AbortJob(job))

"""The instance's state machine: every attempt that it holds.

It prefetches, runs, stops and releases them as gateways say, and refuses those that don't fit. It
doesn't know what a migration is.
"""

from abc import ABC, abstractmethod
from array import array

from msgspec.structs import replace

from kvferry.instance.actions import STORE, AbortFetch
from kvferry.instance.batching.local_queue import LocalQueue
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Admission, BlockTable, Wanted
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.instance.blocks.hybrid_table import HybridTable
from kvferry.instance.blocks.idle_prefixes import IdlePrefixes
from kvferry.instance.fetch_accounting import ActiveFetch, started_message
from kvferry.instance.leases import Leases
from kvferry.instance.load_reporter import LoadReporter
from kvferry.instance.store_policy import StorePolicy
from kvferry.protocol.actions import Action, Send
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import (
    SCHEDULER,
    Closed,
    DemotePrefix,
    ExportPrefix,
    Failed,
    Hello,
    ImportPrefix,
    Message,
    Output,
    Preempted,
    Prefetch,
    Prefetched,
    Prefilled,
    PrefixExported,
    Refused,
    Release,
    Run,
    Stop,
    Stopped,
)
from kvferry.protocol.types import Capacity, Context, Delta, Phase, PrefixTokens, api_field_names


class InstanceCore(ABC):
    def __init__(self, capacity: Capacity, pool: DevicePool, queue: LocalQueue) -> None:
        self.store_policy: StorePolicy | None = None
        self.capacity = capacity
        self.pool = pool
        self._queue = queue
        queue.on_admitted = self._on_admitted
        self.sequences: dict[int, Sequence] = {}
        self._leases = Leases()
        self._fetches: dict[int, ActiveFetch] = {}
        self.meter = queue.meter
        self._prefixes = IdlePrefixes(pool)
        self.reporter = LoadReporter(pool, self._prefixes, self.meter)
        self._actions: list[Action] = []
        self._now = 0.0

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        self._now = now
        match message:
            case Prefetch():
                self._prefetch(sender, message)
            case Run():
                self._run(sender, message, now)
            case Stop(attempt, lease_s) if attempt in self.sequences:
                self._stop(self.sequences[attempt], now + lease_s)
            case Release(attempt) if attempt in self.sequences:
                self._drop(self.sequences[attempt])
            case ExportPrefix(attempt, name):
                exported = PrefixExported(attempt, self._prefixes.export(name, now))
                self._actions.append(Send(sender, exported))
            case ImportPrefix(attempt, prefix, source):
                tokens = array("I", prefix.tokens).tolist()
                context = Context("", attempt, prefix.root, tokens, 0, source, prefix.adapter)
                prefetch = Prefetch(context, _IMPORT_LEASE_S, prompt_tokens=prefix.prompt_tokens)
                self._prefetch(sender, prefetch, prefix)
            case DemotePrefix(name):
                self._prefixes.demote(name)
            case Hello() if sender == SCHEDULER:
                self.reporter.start_over()
            case Closed():
                for sequence in [s for s in self.sequences.values() if s.gateway == sender]:
                    self._drop(sequence)
        return self._advance_and_flush(now)

    def tick(self, now: float) -> list[Action]:
        for sequence in self._leases.expired(now):
            self._refuse(sequence)
        return self._advance_and_flush(now)

    def note_backend(self, attempt: int, backend: str | None) -> None:
        if sequence := self.sequences.get(attempt):
            sequence.backend = backend

    @abstractmethod
    def _wanted(self, sequence: Sequence, source: str) -> list[Wanted]:
        """The blocks that are worth fetching."""

    @abstractmethod
    def _fetch_action(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> Action:
        """The action that fetches them."""

    @abstractmethod
    def _advance(self) -> None:
        """Keep the engine at work, after any event."""

    def _deliver(self, results: list[tuple[Sequence, Delta]], now: float) -> None:
        deltas: dict[str, list[Delta]] = {}
        for sequence, delta in results:
            deltas.setdefault(sequence.gateway, []).append(delta)
            if self.store_policy:
                self._actions += self.store_policy.on_computed(sequence, sequence.table.computed)
            if delta.finish:
                self._drop(sequence)
        self._actions += [Send(gateway, Output(share)) for gateway, share in deltas.items()]
        for sequence, _ in results:
            if sequence.handoff_lease_s and sequence.phase is Phase.RUNNING:
                self._stop(sequence, now + sequence.handoff_lease_s)

    def _note_prefill(self, sequence: Sequence, tokens: int) -> None:
        if self.store_policy:
            self._actions += self.store_policy.on_computed(sequence, tokens)
        if sequence.handoff_lease_s:
            prefilled = Prefilled(sequence.request, sequence.attempt, tokens)
            self._actions.append(Send(sequence.gateway, prefilled))

    def _end_fetch(
        self, attempt: int, computed: int, copied_blocks: int, failed: bool, now: float
    ) -> list[Action]:
        fetch, sequence, self._now = self._fetches.pop(attempt), self.sequences.get(attempt), now
        if sequence and sequence.phase is Phase.ARRIVING:
            if not sequence.table.awaits(fetch.wanted):
                computed = copied_blocks = 0
            gained = fetch.credit(sequence, computed, copied_blocks, self.capacity, now)
            if not failed:
                duration_s = now - fetch.began_at
                self.meter.note_fetch(gained, duration_s, from_store=fetch.source == STORE)
            if self.store_policy and fetch.source == STORE:
                self.store_policy.on_loaded(
                    fetch.wanted, copied_blocks, failed, fetch.began_at, now
                )
            if fetch.next and not failed:
                self._fetch(sequence, *fetch.next)
            elif (
                not failed
                and sequence not in self._leases
                and (wanted := sequence.table.wanted_instead(fetch.wanted))
            ):
                self._begin_fetch(sequence, fetch.source, wanted)
            else:
                self._on_fetch_done(sequence, failed)
        self.pool.unpin([wanted.block for wanted in fetch.wanted])
        return self._advance_and_flush(now)

    def _prefetch(
        self, gateway: str, prefetch: Prefetch, importing: PrefixTokens | None = None
    ) -> None:
        context, kept = prefetch.context, self.capacity.kept_prompt(prefetch.prompt_tokens)
        is_new = context.attempt not in self.sequences
        if is_prompt_first := is_new and 0 < kept < len(context.tokens) - 1:
            context = replace(context, tokens=context.tokens[: kept + 1])
        sequence = self._sequence_for(gateway, context)
        sequence.importing = importing
        sequence.next_prefetch = prefetch if is_prompt_first else None
        if self._admit(sequence) is Admission.NOW:
            self._leases.grant(sequence, self._now + prefetch.lease_s)
            self._fetch(sequence, context.source, prefetch.computed)
        else:
            self._refuse(sequence)

    def _on_imported(self, sequence: Sequence, prefix: PrefixTokens) -> None:
        ended_at = self._now - prefix.idle_s
        self._prefixes.add(sequence.table, prefix.prompt_tokens, ended_at, prefix.adapter)
        self._drop(sequence)
        self._prefixes.restore_order()

    def _run(self, gateway: str, run: Run, now: float) -> None:
        sequence = self._sequence_for(gateway, run.context)
        takes_any_grammar = self.capacity.abilities >= {"grammar", "resumes"}
        if run.sampling.grammar_is_optional and not takes_any_grammar:
            run = replace(run, sampling=replace(run.sampling, grammar=None))
        if lacking := run.sampling.needs() - self.capacity.abilities:
            why = f"This server's engine doesn't support {api_field_names(lacking)}."
            self._fail(sequence, Failure("engine_refused", why))
            return
        sequence.prepare(run, now)
        self._prefixes.supersede(sequence.table)
        self._leases.end(sequence)
        would_jump_the_queue = run.stays and self._queue.waiting and not sequence.table.blocks
        is_held_back = would_jump_the_queue and sequence.table.can_ever_fit
        admission = Admission.LATER if is_held_back else self._admit(sequence)
        if admission is Admission.NOW:
            self._fetch(sequence, sequence.source)
        elif admission is Admission.LATER and run.stays:
            self._queue.add(sequence)
        else:
            self._refuse(sequence)

    def _on_admitted(self, sequence: Sequence) -> None:
        sequence.phase = Phase.ARRIVING
        if sequence.started:
            self._enqueue(sequence)
        else:
            self._fetch(sequence, sequence.source)

    def _stop(self, sequence: Sequence, deadline: float) -> None:
        self._queue.remove(sequence)
        sequence.phase = Phase.STOPPED
        sequence.table.seal_tail()
        self._leases.grant(sequence, deadline)
        self._send(sequence, Stopped(sequence.request, sequence.attempt))

    def _sequence_for(self, gateway: str, context: Context) -> Sequence:
        self.reporter.acknowledge(context.attempt)
        if sequence := self.sequences.get(context.attempt):
            tokens = sequence.table.tokens
            tokens += context.tokens[len(tokens) :]
            return sequence
        start = self.pool, context.root, context.tokens
        table = HybridTable(*start, self.capacity) if self.capacity.groups else BlockTable(*start)
        sequence = Sequence(context.request, context.attempt, gateway, context.priority, table)
        sequence.adapter, sequence.tenant = context.adapter, context.tenant
        self.sequences[context.attempt] = sequence
        return sequence

    def _admit(self, sequence: Sequence) -> Admission:
        if not sequence.table.blocks and sequence.table.can_ever_fit:
            admitted = sum(s.phase in _ADMITTED for s in self.sequences.values())
            if admitted > self.capacity.max_sequences:
                return Admission.LATER
        return self._queue.admit(sequence)

    def _fetch(self, sequence: Sequence, source: str | None, computed: int | None = None) -> None:
        if sequence.attempt in self._fetches:
            self._fetches[sequence.attempt].next = source, computed
            return
        wanted = self._wanted(sequence, source) if source else []
        if computed is not None:
            wanted = [
                block for block in wanted if block.computed <= computed and not block.is_entry
            ]
        if source and wanted:
            self._begin_fetch(sequence, source, wanted)
        else:
            self._on_fetch_done(sequence, failed=False)

    def _begin_fetch(self, sequence: Sequence, source: str, wanted: list[Wanted]) -> None:
        self.pool.pin(one.block for one in wanted)
        self._fetches[sequence.attempt] = ActiveFetch(source, wanted, self._now)
        self._actions.append(self._fetch_action(sequence, source, wanted))

    def _on_fetch_done(self, sequence: Sequence, failed: bool) -> None:
        if sequence.next_prefetch and sequence in self._leases and not failed:
            self._prefetch(sequence.gateway, sequence.next_prefetch, sequence.importing)
        elif sequence.importing:
            self._on_imported(sequence, sequence.importing)
        elif sequence in self._leases:
            tokens = sequence.table.computed
            self._send(sequence, Prefetched(sequence.request, sequence.attempt, tokens, failed))
        elif self.store_policy and (
            wanted := self.store_policy.to_load(sequence, self._wanted, self._now)
        ):
            self._begin_fetch(sequence, STORE, wanted)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        self._queue.add(sequence)
        self.reporter.report_soon()

    def _refuse(self, sequence: Sequence) -> None:
        self._send(sequence, Refused(sequence.request, sequence.attempt))
        self._drop(sequence)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        self._send(sequence, Failed(sequence.request, sequence.attempt, failure))
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt]
        if self.store_policy:
            self._actions += self.store_policy.on_end(sequence)
        name = None
        if sequence.keeps_prefix and sequence.phase in (Phase.RUNNING, Phase.STOPPED):
            name = self._prefixes.add(
                sequence.table, sequence.prompt_tokens, self._now, sequence.adapter
            )
        has_migrated = sequence.phase is Phase.STOPPED and not sequence.handoff_lease_s
        self._queue.remove(sequence)
        self._leases.end(sequence)
        sequence.phase = Phase.STOPPED
        sequence.table.release()
        if name and has_migrated:
            self._prefixes.demote(name)
        if sequence.attempt in self._fetches:
            self._actions.append(AbortFetch(sequence.attempt))
        self.reporter.report_soon()

    def _send(self, sequence: Sequence, message: Message) -> None:
        self._actions.append(Send(sequence.gateway, message))
        self.reporter.report_soon()

    def _advance_and_flush(self, now: float) -> list[Action]:
        self._now = now
        self._advance()
        actions, self._actions = self._actions, []
        # The load goes first, so that whoever sees a request end also sees its blocks free.
        return self.reporter.report(self.sequences.values(), now) + actions

    def _preempt(self) -> None:
        """Take leased blocks back, and preempt only if that isn't enough."""
        while self._queue.shortfall > 0 and (leased := self._leases.cheapest()):
            self._refuse(leased)
        if not self._fetches.keys() <= self.sequences.keys():
            return  # An aborted fetch is about to give blocks back. Who needs one skips a step.
        for victim in self._queue.preempt():
            stays = victim.phase is Phase.PREEMPTED
            swapped = stays and victim.table.swapped > 0
            self._send(victim, Preempted(victim.request, victim.attempt, stays, swapped))
            if not stays:
                self._drop(victim)

    def _start(self, sequence: Sequence, reused_tokens: int) -> None:
        sequence.started, sequence.progress_at = True, self._now
        sequence.prefill_tokens = len(sequence.table.tokens) - reused_tokens
        self._send(sequence, started_message(sequence, reused_tokens, self._now))


_IMPORT_LEASE_S = 60.0
_ADMITTED = (Phase.ARRIVING, Phase.RUNNING)

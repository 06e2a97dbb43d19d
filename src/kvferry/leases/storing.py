"""What an instance asks of the KV store: which blocks to load, and which to keep there."""

from collections.abc import Callable

from kvferry.batcher.sequence import Sequence
from kvferry.blocks.table import Wanted
from kvferry.leases.actions import Keep
from kvferry.leases.economy import Economy
from kvferry.protocol.events import Report, StoreLookup
from kvferry.protocol.keys import KeyChain, engine_root
from kvferry.protocol.roles import Action
from kvferry.protocol.terms import Capacity, Delta

_WHOLE_EVERY = 16
"""After so many blocks, and at its end, all of a sequence is offered again. That mends any gap, and
has the store evict it from its end."""


class Storing:
    def __init__(self, instance: str, capacity: Capacity, report: Report) -> None:
        self._instance = instance
        self._size = capacity.block_size
        self._layout = capacity.layout
        self._report = report
        self._economy = Economy()

    def to_load(
        self, sequence: Sequence, lacking: Callable[[Sequence], list[Wanted]], now: float
    ) -> list[Wanted]:
        """Once for an attempt, when it has what the instance and any peer could give it."""
        if sequence.store_keys:
            return []
        keys, size = self._keys(sequence), self._size
        full = (block for block in lacking(sequence) if not block.computed % size)
        wanted = [block._replace(key=keys.ending_at(block.computed)) for block in full]
        if wanted and not self._economy.favours_loading(len(wanted) * size, now):
            self._report(StoreLookup(self._instance, len(wanted), 0, size, skipped=True))
            return []
        return wanted

    def on_loaded(
        self, wanted: list[Wanted], hits: int, failed: bool, began_at: float, now: float
    ) -> None:
        hits = min(hits, len(wanted))  # An engine with its own cache may have lacked more.
        self._report(StoreLookup(self._instance, len(wanted), hits, self._size))
        if not failed:
            self._economy.note_load(hits * self._size, now - began_at, now)

    def on_computed(self, sequence: Sequence, tokens: int) -> list[Action]:
        """A block goes as soon as it is full, so that a crash loses little."""
        first, end = sequence.stored_blocks, tokens // self._size
        if end <= first:
            return []
        if end // _WHOLE_EVERY > first // _WHOLE_EVERY:
            first = 0
        sequence.stored_blocks = end
        return [Keep(list(map(self._keys(sequence).full, range(first, end))))]

    def on_token(self, sequence: Sequence, delta: Delta) -> list[Action]:
        if sequence.prefill_tokens:
            self._economy.note_prefill(sequence.prefill_tokens, delta.step_s)
            sequence.prefill_tokens = 0
        return self.on_computed(sequence, sequence.table.computed)

    def on_end(self, sequence: Sequence) -> list[Action]:
        blocks, sequence.stored_blocks = sequence.stored_blocks, 0
        return self.on_computed(sequence, blocks * self._size)

    def compute_s(self, blocks: int) -> float | None:
        return self._economy.compute_s(blocks * self._size)

    def _keys(self, sequence: Sequence) -> KeyChain:
        if not sequence.store_keys:
            root = engine_root(sequence.table.root, self._layout)
            sequence.store_keys = KeyChain(root, sequence.table.tokens, self._size)
        return sequence.store_keys

"""What an instance asks of the KV store: which blocks to load, and which to keep there."""

import math
from collections.abc import Callable

from kvferry.instance.actions import STORE, SaveToStore
from kvferry.instance.batching.cost_meter import CostMeter
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Wanted
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import HashChain, engine_root
from kvferry.protocol.events import Report, StoreLookup
from kvferry.protocol.types import Capacity

_WEIGHT = 0.3
_TRUSTED_S = 10.0
"""A store that seemed slow gets another try after this."""


class StoreCostModel:
    """Until it has seen both, it says to load."""

    def __init__(self) -> None:
        self._load_token_s: float | None = None
        self._fixed_s = math.inf
        self._asked_at = -math.inf

    def note_load(self, tokens: int, duration_s: float, now: float) -> None:
        """The quickest is taken for the fixed cost of any."""
        if now - self._asked_at > _TRUSTED_S:
            self._fixed_s, self._load_token_s = math.inf, None
        self._asked_at, self._fixed_s = now, min(self._fixed_s, duration_s)
        if tokens:
            self._load_token_s = _blend(self._load_token_s, (duration_s - self._fixed_s) / tokens)

    def favours_loading(self, tokens: int, compute_s: float | None, now: float) -> bool:
        if compute_s is None or now - self._asked_at > _TRUSTED_S:
            return True
        return self._fixed_s + tokens * (self._load_token_s or 0.0) < compute_s


def _blend(old: float | None, new: float) -> float:
    return new if old is None else old + (new - old) * _WEIGHT


_WHOLE_EVERY = 16
"""After so many blocks, and at its end, all of a sequence is offered again. That mends any gap, and
has the store evict it from its end."""


class StorePolicy:
    def __init__(self, instance: str, capacity: Capacity, meter: CostMeter, report: Report) -> None:
        self._meter = meter
        self._instance = instance
        self._size = capacity.block_size
        self._layout = capacity.layout
        self._report = report
        self._cost_model = StoreCostModel()

    def to_load(
        self, sequence: Sequence, lacking: Callable[[Sequence, str], list[Wanted]], now: float
    ) -> list[Wanted]:
        """Once for an attempt, when it has what the instance and any peer could give it."""
        if sequence.store_hashes:
            return []
        hashes, size = self._hashes(sequence), self._size
        full = (block for block in lacking(sequence, STORE) if not block.computed % size)
        wanted = [
            block if block.is_entry else block._replace(block_hash=hashes.ending_at(block.computed))
            for block in full
        ]
        compute_s = (
            self._prefill_s(sequence.table.computed, wanted[-1].computed) if wanted else None
        )
        if wanted and not self._cost_model.favours_loading(len(wanted) * size, compute_s, now):
            self._report(StoreLookup(self._instance, len(wanted), 0, size, skipped=True))
            return []
        return wanted

    def on_loaded(
        self, wanted: list[Wanted], hits: int, failed: bool, began_at: float, now: float
    ) -> None:
        hits = min(hits, len(wanted))  # An engine with its own cache may have lacked more.
        self._report(StoreLookup(self._instance, len(wanted), hits, self._size))
        if not failed:
            self._cost_model.note_load(hits * self._size, now - began_at, now)

    def on_computed(self, sequence: Sequence, tokens: int) -> list[Action]:
        """A block goes as soon as it is full, so that a crash loses little."""
        first, end = sequence.stored_blocks, tokens // self._size
        if end <= first:
            return []
        if end // _WHOLE_EVERY > first // _WHOLE_EVERY:
            first = 0
        sequence.stored_blocks = end
        blocks = list(map(self._hashes(sequence).full, range(first, end)))
        entries = sequence.table.kept_entries(first * self._size, tokens)
        return [SaveToStore(hashes) for hashes in (blocks, *entries)]

    def on_end(self, sequence: Sequence) -> list[Action]:
        blocks, sequence.stored_blocks = sequence.stored_blocks, 0
        sequence.table.keep_prefix(blocks * self._size)
        return self.on_computed(sequence, blocks * self._size)

    def compute_s(self, blocks: int) -> float | None:
        return self._prefill_s(0, blocks * self._size)

    def _prefill_s(self, start: int, end: int) -> float | None:
        costs = self._meter.costs
        return costs.prefill_s(start, end) if costs.prefill else None

    def _hashes(self, sequence: Sequence) -> HashChain:
        if not sequence.store_hashes:
            root = engine_root(sequence.table.root, self._layout)
            sequence.store_hashes = HashChain(root, sequence.table.tokens, self._size)
        return sequence.store_hashes

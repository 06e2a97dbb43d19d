"""Which LoRA adapters an instance keeps loaded, and which sequences wait for theirs."""

from dataclasses import dataclass, field

from kvferry.engines.step_engine import AdapterWeights
from kvferry.instance.batching.sequence import Sequence
from kvferry.protocol.types import LoraAdapter, Phase

_CLAIMING = (Phase.ARRIVING, Phase.RUNNING)
"""One that waits for blocks gives its slot up, as those blocks may be waiting for the slot."""


@dataclass(slots=True)
class _Slot:
    weights: AdapterWeights | None = None
    """None while it loads."""
    users: list[Sequence] = field(default_factory=list)

    @property
    def is_idle(self) -> bool:
        return self.weights is not None and not self.users


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, _Slot] = {}  # by digest; the one that was joined longest ago first
        self._waiting: dict[Sequence, LoraAdapter] = {}

    @property
    def loaded(self) -> frozenset[str]:
        return frozenset(digest for digest, slot in self._slots.items() if slot.weights is not None)

    @property
    def is_claimed(self) -> bool:
        return bool(self._waiting) or any(slot.users for slot in self._slots.values())

    def claim(self, sequence: Sequence, adapter: LoraAdapter) -> None:
        """It gets its `adapter_weights` in some later `assign`, or when they are loaded."""
        slot = self._slots.get(adapter.digest)
        if not (slot and sequence in slot.users):
            self._waiting[sequence] = adapter

    def assign(self) -> list[LoraAdapter]:
        """Give slots to those that wait, by rank. Returns the adapters that must be loaded.

        An adapter that finds none closes one to all who come later, so that it is sure to empty.
        """
        self._release()
        to_load, closed_by = [], dict[str, str]()
        for sequence in sorted(self._waiting, key=Sequence.rank):
            adapter = self._waiting[sequence]
            digest, closed = adapter.digest, closed_by.values()
            if digest not in self._slots and self._make_room():
                self._slots[digest] = _Slot()
                to_load.append(adapter)
            if digest in self._slots and digest not in closed:
                self._join(sequence, digest)
            elif digest not in self._slots and len(closed) < self._count:
                closed_by.setdefault(digest, next(d for d in self._slots if d not in closed))
        return to_load

    def fill(self, digest: str, weights: AdapterWeights) -> None:
        slot = self._slots[digest]
        slot.weights = weights
        for sequence in slot.users:
            sequence.adapter_weights = weights

    def abandon(self, digest: str) -> list[Sequence]:
        """It can't be loaded. Returns those that were waiting for that."""
        return self._slots.pop(digest).users

    def _release(self) -> None:
        self._waiting = {s: adapter for s, adapter in self._waiting.items() if s.phase in _CLAIMING}
        for slot in self._slots.values():
            for sequence in [user for user in slot.users if user.phase not in _CLAIMING]:
                slot.users.remove(sequence)
                sequence.adapter_weights = None

    def _make_room(self) -> bool:
        if len(self._slots) == self._count:
            if not (idle := next((d for d, slot in self._slots.items() if slot.is_idle), None)):
                return False
            del self._slots[idle]
        return True

    def _join(self, sequence: Sequence, digest: str) -> None:
        del self._waiting[sequence]
        slot = self._slots[digest] = self._slots.pop(digest)
        slot.users.append(sequence)
        sequence.adapter_weights = slot.weights

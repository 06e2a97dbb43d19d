"""Stands in for an instance: it has no blocks, but reports what a real one would."""

from collections import Counter
from typing import NamedTuple

from kvferry.protocol.block_hashes import BlockHash, checkpoint_lengths
from kvferry.protocol.costs import Costs
from kvferry.protocol.messages import Load
from kvferry.protocol.types import Capacity, IdlePrefix, Phase, Presence, Resident

GATEWAY = "g"
BLOCK_SIZE = 16

_COSTS_EVERY = 16


class HashedHistory(NamedTuple):
    """A conversation so far. It has no tokens, as the scheduler sees only their hashes."""

    conversation: int
    tokens: int
    system_tokens: int
    """All conversations begin with the same ones."""

    def hash_at(self, tokens: int) -> BlockHash:
        return b"%12d%12d" % (self.conversation if tokens > self.system_tokens else -1, tokens)

    def checkpoints(self) -> list[tuple[BlockHash, int]]:
        return [(self.hash_at(n), n) for n in checkpoint_lengths(self.tokens, BLOCK_SIZE)]

    @property
    def name(self) -> BlockHash:
        return self.hash_at(self.tokens)


class ReportingInstance:
    def __init__(self, capacity: Capacity, costs: Costs) -> None:
        self.running: dict[int, tuple[HashedHistory, Resident]] = {}
        self.idle: dict[BlockHash, tuple[HashedHistory, float]] = {}
        """Each with the time of its last use, oldest first."""
        self._capacity, self._costs = capacity, costs
        self._users = {Presence.HELD: Counter[BlockHash](), Presence.CACHED: Counter[BlockHash]()}
        self._blocks = Counter[Presence]()
        self._reported: dict[BlockHash, Presence] = {}
        self._touched: dict[BlockHash, None] = {}
        self._idle_changes: dict[BlockHash, IdlePrefix | None] = {}
        self._seen: list[int] = []
        self._reports = 0

    def cached_tokens(self, history: HashedHistory) -> int:
        own = (old for old, _ in self.idle.values() if old.conversation == history.conversation)
        return max((old.tokens for old in own), default=history.system_tokens)

    def acknowledge(self, attempt: int) -> None:
        self._seen.append(attempt)

    def run(
        self,
        attempt: int,
        history: HashedHistory,
        uncomputed: int = 1,
        phase: Phase = Phase.RUNNING,
    ) -> None:
        """Start an attempt, or note its progress."""
        if attempt not in self.running:
            self.acknowledge(attempt)
            self._count(history, Presence.HELD, 1)
            for name, (old, _) in list(self.idle.items()):
                if old.conversation == history.conversation:
                    self.evict(name)
        sizes = history.tokens, uncomputed
        resident = Resident(f"r{attempt}", attempt, GATEWAY, phase, *sizes, 0, 0.0, False)
        self.running[attempt] = history, resident

    def release(self, attempt: int) -> HashedHistory:
        history, _ = self.running.pop(attempt)
        self._count(history, Presence.HELD, -1)
        return history

    def keep(self, history: HashedHistory, now: float, idle_s: float = 0.0) -> None:
        self.evict(history.name)
        self._count(history, Presence.CACHED, 1)
        self.idle[history.name] = history, now - idle_s
        if checkpoints := history.checkpoints():
            tokens, own = history.tokens, history.tokens - history.system_tokens
            prefix = IdlePrefix(checkpoints[-1][0], tokens, tokens, own, idle_s)
            self._idle_changes[history.name] = prefix

    def evict(self, name: BlockHash) -> None:
        if name in self.idle:
            self._count(self.idle.pop(name)[0], Presence.CACHED, -1)
            self._idle_changes[name] = None

    def report(self) -> Load:
        while self.idle and self._blocks.total() > self._capacity.blocks:
            self.evict(next(iter(self.idle)))
        held, cached = self._users.values()
        changes = {}
        for one in self._touched:
            unheld = Presence.CACHED if cached[one] else Presence.EVICTED
            presence = Presence.HELD if held[one] else unheld
            if presence is not self._reported.get(one, Presence.EVICTED):
                changes[one] = self._reported[one] = presence
        load = Load(
            self._blocks[Presence.HELD],
            self._blocks[Presence.CACHED],
            [resident for _, resident in self.running.values()],
            self._seen,
            changes,
            idle_prefixes=self._idle_changes,
            costs=None if self._reports % _COSTS_EVERY else self._costs,
        )
        self._seen, self._touched, self._idle_changes = [], {}, {}
        self._reports += 1
        return load

    def _count(self, history: HashedHistory, presence: Presence, change: int) -> None:
        self._blocks[presence] += change * self._capacity.blocks_for(history.tokens)
        for checkpoint, _ in history.checkpoints():
            self._users[presence][checkpoint] += change
            self._touched[checkpoint] = None

"""The prefixes that finished requests left in the cache, one for each recent conversation.

The pool knows only single blocks. This knows which of them go together, so that the scheduler can
tell how much of the cache is likely to be used again, and can have a conversation moved whole.
"""

from array import array
from collections import Counter
from dataclasses import dataclass

from kvferry.instance.blocks.block_table import BlockTable
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.block_hashes import BlockHash, checkpoint_lengths
from kvferry.protocol.cache_groups import GENERATION_PROMPT_TOKENS
from kvferry.protocol.types import IdlePrefix, LoraAdapter, PrefixTokens

_MOST = 256


@dataclass(slots=True)
class _Prefix:
    root: BlockHash
    tokens: "array[int]"
    prompt_tokens: int
    hashes: list[BlockHash]
    lasting: int
    """How many of its blocks the next turn is sure to share."""
    checkpoints: list[int]
    """In blocks."""
    ended_at: float
    adapter: LoraAdapter | None
    shared: int = 0
    """How many of its blocks another prefix had too, when it came."""
    probe: BlockHash = b""
    """Once this block is evicted, too little of it is left to count."""

    def first_own(self, shared: int) -> int:
        """The index of a block that is surely its own. Others may share up to a checkpoint."""
        return next((n for n in self.checkpoints if n > shared), len(self.hashes)) - 1


class IdlePrefixes:
    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._size = pool.block_size
        self._prefixes: dict[BlockHash, _Prefix] = {}  # by their last block's hash, oldest first
        self._sharers = Counter[BlockHash]()  # of each checkpoint
        self._changed: dict[BlockHash, None] = {}

    def add(
        self, table: BlockTable, prompt_tokens: int, ended_at: float, adapter: LoraAdapter | None
    ) -> BlockHash | None:
        """Returns its name, unless it has no full block."""
        if not (hashes := table.full_hashes(table.filled)):
            return None
        self._remove(hashes[-1])
        size, length = self._size, len(hashes) * self._size + 1
        lasting = min(len(hashes), max(1, (prompt_tokens - GENERATION_PROMPT_TOKENS) // size))
        checkpoints = [tokens // size for tokens in checkpoint_lengths(length, size)]
        tokens = array("I", table.tokens[:length])
        prefix = _Prefix(
            table.root, tokens, prompt_tokens, hashes, lasting, checkpoints, ended_at, adapter
        )
        prefix.shared = self._shared(prefix)
        prefix.probe = hashes[max(prefix.first_own(prefix.shared), len(hashes) // 2)]
        self._sharers.update(hashes[blocks - 1] for blocks in checkpoints)
        self._prefixes[hashes[-1]], self._changed[hashes[-1]] = prefix, None
        self._prune()
        return hashes[-1]

    def restore_order(self) -> None:
        """After an import, as those blocks came last but may have been idle the longest."""
        if not self._prefixes:
            return
        *others, (_, imported) = self._prefixes.items()
        for name, prefix in others:
            if prefix.ended_at > imported.ended_at:
                self._prefixes[name] = self._prefixes.pop(name)
                self._pool.touch(prefix.hashes)

    def supersede(self, table: BlockTable) -> None:
        """A request is starting. The prefix of its last turn, if that is here, is idle no more."""
        most = (len(table.tokens) - 1) // self._size
        earlier = [
            (len(p.hashes) <= most and table.hash_at(len(p.hashes)) == name, p.lasting, name)
            for name, p in self._prefixes.items()
            if p.root == table.root
            and p.lasting <= most
            and p.prompt_tokens <= len(table.tokens)
            and table.hash_at(p.lasting) == p.hashes[p.lasting - 1]
        ]
        if earlier:
            self._remove(max(earlier)[-1])

    def export(self, name: BlockHash, now: float) -> PrefixTokens | None:
        if not (prefix := self._prefixes.get(name)):
            return None
        tokens, idle_s = prefix.tokens.tobytes(), now - prefix.ended_at
        return PrefixTokens(prefix.root, tokens, prefix.prompt_tokens, idle_s, prefix.adapter)

    def demote(self, name: BlockHash) -> None:
        if prefix := self._remove(name):
            own = prefix.hashes[prefix.first_own(self._shared(prefix)) :]
            self._pool.demote(own)
            self._pool.host.demote(own)

    def start_over(self) -> None:
        self._changed = dict.fromkeys(self._prefixes)

    def take_changes(self, now: float) -> dict[BlockHash, IdlePrefix | None]:
        changed, self._changed = self._changed, {}
        return {name: self._describe(name, now) for name in changed}

    def _describe(self, name: BlockHash, now: float) -> IdlePrefix | None:
        if not (prefix := self._prefixes.get(name)):
            return None
        checkpoint = prefix.hashes[max(n for n in prefix.checkpoints if n <= prefix.lasting) - 1]
        tokens = len(prefix.hashes) * self._size
        own_tokens = tokens - prefix.shared * self._size
        return IdlePrefix(
            checkpoint, prefix.prompt_tokens, tokens, own_tokens, now - prefix.ended_at
        )

    def _shared(self, prefix: _Prefix) -> int:
        shared = (n for n in reversed(prefix.checkpoints) if prefix.hashes[n - 1] in self._sharers)
        return next(shared, 0)

    def _prune(self) -> None:
        pool, host, prefixes = self._pool, self._pool.host, self._prefixes
        for name in [n for n, p in prefixes.items() if p.probe not in pool and p.probe not in host]:
            self._remove(name)
        if len(prefixes) > _MOST:
            self._remove(next(iter(prefixes)))

    def _remove(self, name: BlockHash) -> _Prefix | None:
        if prefix := self._prefixes.pop(name, None):
            self._changed[name] = None
            for checkpoint in (prefix.hashes[blocks - 1] for blocks in prefix.checkpoints):
                self._sharers[checkpoint] -= 1
                if not self._sharers[checkpoint]:
                    del self._sharers[checkpoint]
        return prefix

"""What the scheduler knows of one instance's prefix cache."""

from bisect import bisect_left
from dataclasses import dataclass

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import IdlePrefix, Presence
from kvferry.scheduler.queue import Queued


@dataclass(eq=False, slots=True)
class Prefix:
    """An idle prefix: the KV that a request left for its conversation's next turn."""

    name: BlockHash
    checkpoint: BlockHash
    tokens: int
    own_tokens: int
    idle_since: float
    has_moved: bool = False
    """Or was to. A move is tried once."""
    is_extended: bool = False


class InstanceCache:
    def __init__(self, block_size: int) -> None:
        self.checkpoints: dict[BlockHash, Presence] = {}
        self.idle: dict[BlockHash, Prefix] = {}
        self._block_size = block_size
        self._by_checkpoint: dict[BlockHash, Prefix] = {}

    def tokens(self, queued: Queued, at_least: Presence) -> int:
        """To within an eighth, or nearly exact where an idle prefix tells more."""
        if not (count := self._shared_checkpoints(queued, at_least)):
            return 0
        last, tokens = queued.prefix_checkpoints[count - 1]
        if at_least is Presence.HELD or not (prefix := self._by_checkpoint.get(last)):
            return tokens
        following = queued.prefix_checkpoints[count : count + 1]
        most = (following[0][1] if following else queued.tokens) - 1
        return max(tokens, min(prefix.tokens, most // self._block_size * self._block_size))

    def idle_tokens(self, since: float) -> int:
        """Of the prefixes that have been used since then."""
        return sum(one.own_tokens for one in self.idle.values() if one.idle_since > since)

    def take_extended(self, queued: Queued) -> Prefix | None:
        """The idle prefix that the request extends, which is then idle no more."""
        count = self._shared_checkpoints(queued, Presence.HOST) if self.idle else 0
        for checkpoint, _ in reversed(queued.prefix_checkpoints[max(0, count - 2) : count]):
            if prefix := self._by_checkpoint.get(checkpoint):
                prefix.is_extended = True
                self.forget(prefix.name)
                return prefix
        return None

    def note_idle(self, name: BlockHash, idle: IdlePrefix, now: float) -> None:
        prefix = Prefix(name, idle.checkpoint, idle.tokens, idle.own_tokens, now - idle.idle_s)
        self.idle[name] = self._by_checkpoint[idle.checkpoint] = prefix

    def forget(self, name: BlockHash) -> None:
        prefix = self.idle.pop(name, None)
        if prefix and self._by_checkpoint.get(prefix.checkpoint) is prefix:
            del self._by_checkpoint[prefix.checkpoint]

    def _shared_checkpoints(self, queued: Queued, at_least: Presence) -> int:
        """A prefix is evicted from its end, so those that are here are the first ones."""
        wanted, here = queued.prefix_checkpoints, self.checkpoints
        if not wanted or here.get(wanted[0][0], 0) < at_least:
            return 0
        return bisect_left(wanted, True, 1, key=lambda one: here.get(one[0], 0) < at_least)

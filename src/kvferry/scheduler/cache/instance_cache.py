"""What the scheduler knows of one instance's prefix cache."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import IdlePrefix, Presence
from kvferry.scheduler.queue import Queued


@dataclass(eq=False, slots=True)
class Prefix:
    """An idle prefix: the KV that a request left for its conversation's next turn."""

    name: BlockHash
    checkpoint: BlockHash
    prompt_tokens: int
    tokens: int
    own_tokens: int
    idle_since: float
    moves_tried: int = 0


class InstanceCache:
    def __init__(self, block_size: int) -> None:
        self.checkpoints: dict[BlockHash, Presence] = {}
        self.idle: dict[BlockHash, Prefix] = {}
        self._block_size = block_size
        self._by_checkpoint: dict[BlockHash, list[Prefix]] = {}
        self._by_age: tuple[list[float], list[int]] | None = None

    def tokens(self, queued: Queued, at_least: Presence) -> int:
        """To within an eighth, or nearly exact where an idle prefix tells more."""
        if not (count := self._shared_checkpoints(queued, at_least)):
            return 0
        last, tokens = queued.prefix_checkpoints[count - 1]
        if at_least is Presence.HELD or not (prefix := self._extended_at(last, queued)):
            return tokens
        following = queued.prefix_checkpoints[count : count + 1]
        most = (following[0][1] if following else queued.tokens) - 1
        return max(tokens, min(prefix.tokens, most // self._block_size * self._block_size))

    def idle_tokens(self, since: float) -> int:
        """Of the prefixes that have been used since then."""
        if not self._by_age:
            newest = sorted(self.idle.values(), key=attrgetter("idle_since"), reverse=True)
            sums = accumulate((prefix.own_tokens for prefix in newest), initial=0)
            self._by_age = [-prefix.idle_since for prefix in newest], list(sums)
        ages, tokens = self._by_age
        return tokens[bisect_left(ages, -since)]

    def extended_by(self, queued: Queued) -> Prefix | None:
        """The idle prefix of the request's last turn, as far as checkpoints can tell."""
        count = self._shared_checkpoints(queued, Presence.HOST)
        last_two = reversed(queued.prefix_checkpoints[max(0, count - 2) : count])
        return next(filter(None, (self._extended_at(one, queued) for one, _ in last_two)), None)

    def note_idle(self, name: BlockHash, idle: IdlePrefix, now: float) -> None:
        sizes = idle.prompt_tokens, idle.tokens, idle.own_tokens
        self.idle[name] = prefix = Prefix(name, idle.checkpoint, *sizes, now - idle.idle_s)
        self._by_checkpoint.setdefault(idle.checkpoint, []).append(prefix)
        self._by_age = None

    def forget(self, name: BlockHash) -> None:
        if prefix := self.idle.pop(name, None):
            self._by_age = None
            self._by_checkpoint[prefix.checkpoint].remove(prefix)
            if not self._by_checkpoint[prefix.checkpoint]:
                del self._by_checkpoint[prefix.checkpoint]

    def _extended_at(self, checkpoint: BlockHash, queued: Queued) -> Prefix | None:
        """A checkpoint that several end on lies in a system prompt, and tells nothing."""
        found = self._by_checkpoint.get(checkpoint, ())
        return found[0] if len(found) == 1 and found[0].prompt_tokens < queued.tokens else None

    def _shared_checkpoints(self, queued: Queued, at_least: Presence) -> int:
        """A prefix is evicted from its end, so those that are here are the first ones."""
        wanted, here = queued.prefix_checkpoints, self.checkpoints
        if not wanted or here.get(wanted[0][0], 0) < at_least:
            return 0
        return bisect_left(wanted, True, 1, key=lambda one: here.get(one[0], 0) < at_least)

"""What the scheduler knows of one instance's prefix cache."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import IdlePrefix, Presence
from kvferry.scheduler.queue import Queued


@dataclass(eq=False, slots=True)
class PrefixView:
    """An idle prefix: the KV that a request left for its conversation's next turn."""

    name: BlockHash
    checkpoint: BlockHash
    prompt_tokens: int
    tokens: int
    own_tokens: int
    idle_since: float
    moves_tried: int = 0


class PrefixMatch(Struct, frozen=True, gc=False):
    """How many of a request's tokens an instance has. Each count includes the one before."""

    held: int = 0
    on_device: int = 0
    cached: int = 0


_NO_MATCH = PrefixMatch()


class InstanceCache:
    def __init__(self, block_size: int) -> None:
        self.checkpoints: dict[BlockHash, Presence] = {}
        self.idle: dict[BlockHash, PrefixView] = {}
        self._block_size = block_size
        self._by_checkpoint: dict[BlockHash, list[PrefixView]] = {}
        self._by_age: tuple[list[float], list[int]] | None = None
        self._matched: Queued | None = None
        self._match = _NO_MATCH

    def match(self, queued: Queued) -> PrefixMatch:
        """A decision asks several times, so the last answer is kept until the cache changes."""
        if queued is not self._matched:
            self._matched, self._match = queued, self._find_match(queued)
        return self._match

    def idle_tokens(self, since: float) -> int:
        """Of the prefixes that have been used since then."""
        if not self._by_age:
            newest = sorted(self.idle.values(), key=attrgetter("idle_since"), reverse=True)
            sums = accumulate((prefix.own_tokens for prefix in newest), initial=0)
            self._by_age = [-prefix.idle_since for prefix in newest], list(sums)
        ages, tokens = self._by_age
        return tokens[bisect_left(ages, -since)]

    def extended_by(self, queued: Queued) -> PrefixView | None:
        """The idle prefix of the request's last turn, as far as checkpoints can tell."""
        count, _ = self._shared_checkpoints(queued, Presence.HOST)
        last_two = reversed(queued.prefix_checkpoints[max(0, count - 2) : count])
        return next(filter(None, (self._extended_at(one, queued) for one, _ in last_two)), None)

    def note_checkpoints(
        self, changes: dict[BlockHash, Presence]
    ) -> tuple[list[BlockHash], list[BlockHash]]:
        """Returns those that have come, and those that have gone."""
        here, come, gone = self.checkpoints, [], []
        for block_hash, presence in changes.items():
            if presence:
                if block_hash not in here:
                    come.append(block_hash)
                here[block_hash] = presence
            elif here.pop(block_hash, None):
                gone.append(block_hash)
        if changes:
            self._matched = None
        return come, gone

    def note_idle(self, name: BlockHash, idle: IdlePrefix, now: float) -> None:
        sizes = idle.prompt_tokens, idle.tokens, idle.own_tokens
        self.idle[name] = prefix = PrefixView(name, idle.checkpoint, *sizes, now - idle.idle_s)
        self._by_checkpoint.setdefault(idle.checkpoint, []).append(prefix)
        self._by_age = self._matched = None

    def forget(self, name: BlockHash) -> None:
        if prefix := self.idle.pop(name, None):
            self._by_age = self._matched = None
            self._by_checkpoint[prefix.checkpoint].remove(prefix)
            if not self._by_checkpoint[prefix.checkpoint]:
                del self._by_checkpoint[prefix.checkpoint]

    def _find_match(self, queued: Queued) -> PrefixMatch:
        count, least = self._shared_checkpoints(queued, Presence.HOST)
        if not count:
            return _NO_MATCH
        cached = on_device = self._tokens_through(count, queued)
        if least is Presence.HOST:
            count, least = self._shared_checkpoints(queued, Presence.CACHED)
            on_device = self._tokens_through(count, queued) if count else 0
        if least is Presence.CACHED:
            count, _ = self._shared_checkpoints(queued, Presence.HELD)
        held = queued.prefix_checkpoints[count - 1][1] if count else 0
        return PrefixMatch(held, on_device, cached)

    def _tokens_through(self, checkpoints: int, queued: Queued) -> int:
        """To within an eighth, or nearly exact where an idle prefix tells more."""
        last, tokens = queued.prefix_checkpoints[checkpoints - 1]
        if last not in self._by_checkpoint or not (prefix := self._extended_at(last, queued)):
            return tokens
        following = queued.prefix_checkpoints[checkpoints : checkpoints + 1]
        most = (following[0][1] if following else queued.tokens) - 1
        return max(tokens, min(prefix.tokens, most // self._block_size * self._block_size))

    def _extended_at(self, checkpoint: BlockHash, queued: Queued) -> PrefixView | None:
        """A checkpoint that several end on lies in a system prompt, and tells nothing."""
        found = self._by_checkpoint.get(checkpoint, ())
        return found[0] if len(found) == 1 and found[0].prompt_tokens < queued.tokens else None

    def _shared_checkpoints(self, queued: Queued, at_least: Presence) -> tuple[int, Presence]:
        """How many, and the lowest presence that was seen among them.

        A prefix is evicted from its end, so those that are here are the first ones. `bisect`
        takes twice as long, for its calls of a key, and this is the scheduler's inner loop.
        """
        wanted, here = queued.prefix_checkpoints, self.checkpoints
        low, middle, high, least = 0, 0, len(wanted), Presence.HELD
        while low < high:
            presence = here.get(wanted[middle][0])
            if presence is None or presence < at_least:
                high = middle
            else:
                low = middle + 1
                if presence < least:
                    least = presence
            middle = (low + high) // 2
        return low, least

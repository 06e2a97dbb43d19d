"""The prefixes of a sequence for which a hybrid model's entries are worth their memory."""

from kvferry.protocol.cache_groups import GENERATION_PROMPT_TOKENS
from kvferry.protocol.types import Capacity

_LIKELY_INTERVALS = 4


class KeptPrefixes:
    """They are those at a fixed interval, and those that are added. Each is of whole blocks."""

    def __init__(self, capacity: Capacity) -> None:
        self._size = size = capacity.block_size
        self._added: set[int] = set()
        # Their entries take less memory than the blocks between them, and don't shorten steps.
        entries = capacity.group_blocks(capacity.blocks * size, 0)
        self._interval = size << (max(entries, capacity.max_step_tokens // size) - 1).bit_length()

    def add(self, tokens: int) -> None:
        self._added.add(self._whole(tokens))

    def note_shared(self, computed: int, filled: int) -> None:
        """Full attention had more than the other groups. What two prompts share, a third may."""
        if filled - computed > GENERATION_PROMPT_TOKENS + self._size:
            self.add(filled)

    def between(self, start: int, end: int) -> list[int]:
        """Those that are longer than `start`, and no longer than `end`."""
        step = self._interval
        regular = range((start // step + 1) * step, end + 1, step)
        return sorted({*regular, *(length for length in self._added if start < length <= end)})

    def latest(self, computed: int) -> list[int]:
        """Those that a later turn is most likely to go on from, the longest last."""
        return sorted({*(n for n in self._added if n <= computed), self._whole(computed)})

    def likely(self, shared: int) -> list[int]:
        """Those that another sequence, which shares so many tokens with this one, may have kept."""
        top, size = self._whole(shared), self._size
        near = range(top, max(0, top - GENERATION_PROMPT_TOKENS - 2 * size), -size)
        regular = range(self._interval, top, self._interval)[-_LIKELY_INTERVALS:]
        return [*near, *regular, *(length for length in self._added if length <= top)]

    def snapshot_end(self, start: int, end: int, length: int) -> int:
        """Where to end a chunk so that the state after it can be kept, or copied after a stop."""
        end = next(iter(self.between(start, end)), end)
        return self._whole(end) if end < length and self._whole(end) > start else end

    def _whole(self, tokens: int) -> int:
        return max(0, tokens) // self._size * self._size

"""A fetch under way, and the account of where an attempt's KV came from."""

from dataclasses import dataclass

from kvferry.instance.actions import STORE
from kvferry.instance.batching.sequence import Sequence
from kvferry.instance.blocks.block_table import Wanted
from kvferry.protocol.messages import Started
from kvferry.protocol.types import Capacity, Tier


@dataclass
class ActiveFetch:
    source: str
    wanted: list[Wanted]
    began_at: float
    next: tuple[str | None, int | None] | None = None
    """The fetch that was asked for while this one was under way."""

    def credit(
        self, sequence: Sequence, computed: int, copied_blocks: int, capacity: Capacity, now: float
    ) -> int:
        """Give the sequence what has come. Returns how many tokens that is."""
        table = sequence.table
        before = table.filled
        table.receive(self.wanted[:copied_blocks], computed)
        gained = min(table.filled - before, copied_blocks * capacity.block_size)
        sequence.fetched_tokens["store" if self.source == STORE else "peer"] += gained
        sequence.fetched_bytes += copied_blocks * capacity.block_bytes
        sequence.fetch_s += max(0.0, now - max(self.began_at, sequence.run_at or now))
        return gained


def started_message(sequence: Sequence, reused_tokens: int, now: float) -> Started:
    is_all_from_store = set(+sequence.fetched_tokens) == {"store"}
    backend = STORE if is_all_from_store else sequence.backend
    return Started(
        sequence.request,
        sequence.attempt,
        reused_tokens,
        sequence.fetched_bytes,
        backend if sequence.fetched_bytes else None,
        _tiers(sequence, reused_tokens),
        sequence.fetch_s,
        now - sequence.run_at - sequence.fetch_s,
    )


def _tiers(sequence: Sequence, reused_tokens: int) -> dict[Tier, int]:
    """Where they came from. An engine's own count beats ours, so it may cut them short."""
    found: dict[Tier, int] = {"host": sequence.table.from_host, "device": reused_tokens}
    tiers: dict[Tier, int] = {}
    for tier, tokens in (*sequence.fetched_tokens.items(), *found.items()):
        if share := min(tokens, reused_tokens - sum(tiers.values())):
            tiers[tier] = share
    return tiers

"""An attempt, as its instance holds it."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile

from kvferry.engines.step_engine import AdapterWeights, GrammarState
from kvferry.instance.batching.lookahead import NgramProposer
from kvferry.instance.blocks.block_table import BlockTable
from kvferry.protocol.block_hashes import HashChain
from kvferry.protocol.cache_groups import GENERATION_PROMPT_TOKENS
from kvferry.protocol.messages import Prefetch, Run
from kvferry.protocol.types import (
    Delta,
    FinishReason,
    Logprobs,
    LoraAdapter,
    Phase,
    PrefixTokens,
    Resident,
    SamplingParams,
    Tier,
)


@dataclass(eq=False, slots=True)
class Sequence:
    request: str
    attempt: int
    gateway: str
    priority: int
    table: BlockTable
    adapter: LoraAdapter | None = None
    tenant: str = ""
    phase: Phase = Phase.ARRIVING
    fetched_bytes: int = 0
    backend: str | None = None
    fetched_tokens: Counter[Tier] = field(default_factory=Counter)
    fetch_s: float = 0.0
    """Since its `Run`."""
    awaited_swaps: int = 0
    """It can't step until the pool's `swaps_done` has reached this."""
    started: bool = False
    prefill_tokens: int = 0
    """What it had to compute when it started, until it has."""
    progress_at: float = 0.0
    """When it started, or last had a token."""
    store_hashes: HashChain | None = None
    """It has them once it has considered the store."""
    stored_blocks: int = 0
    proposer: NgramProposer | None = None
    grammar_state: GrammarState | None = None
    adapter_weights: AdapterWeights | None = None
    """It has them while it holds a slot for its adapter."""
    next_prefetch: Prefetch | None = None
    """It has only the prompt's tokens so far, and this follows once their blocks have come."""
    importing: PrefixTokens | None = None
    """It belongs to no request, and is only here to fetch an idle prefix."""

    # These come with `Run`. Until then the sequence is only being prefetched.
    sampling: SamplingParams = field(init=False)
    prompt_tokens: int = 0
    arrival: float = 0.0
    run_at: float = 0.0
    stays: bool = False
    is_paced: bool = False
    keeps_prefix: bool = False
    alone_until: int = 0
    handoff_lease_s: float | None = None
    source: str | None = None
    trace: dict[str, str] = field(init=False)

    def prepare(self, run: Run, now: float) -> None:
        self.sampling = run.sampling
        self.prompt_tokens = run.prompt_tokens
        self.arrival, self.run_at = now - run.age_s, now
        self.stays, self.is_paced, self.keeps_prefix = run.stays, run.is_paced, run.keeps_prefix
        self.alone_until = run.alone_until
        self.handoff_lease_s = run.handoff_lease_s
        self.source = run.context.source
        self.trace = run.trace
        self.table.keep_prefix(run.prompt_tokens - GENERATION_PROMPT_TOKENS)

    def rank(self) -> tuple[int, float]:
        """Lower is served sooner and preempted later, so the oldest always makes progress."""
        return self.priority, self.arrival

    def finish(self) -> FinishReason | None:
        tokens = self.table.tokens
        if tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(tokens) - self.prompt_tokens >= self.sampling.max_tokens else None

    def delta(
        self,
        newest: list[int],
        finish: FinishReason | None,
        logprobs: list[Logprobs] | None,
        now: float,
    ) -> Delta:
        index = len(self.table.tokens) - len(newest) - self.prompt_tokens
        times, self.progress_at = (now - self.progress_at, now - self.run_at), now
        return Delta(self.request, self.attempt, index, newest, finish, logprobs, *times)

    def draft(self, most: int) -> tuple[int, ...]:
        """A guess that stops short of any finish, so only a step's last token can end it."""
        tokens, sampling = self.table.tokens, self.sampling
        self.proposer = self.proposer or NgramProposer(tokens)
        left = (
            1 if self.handoff_lease_s else sampling.max_tokens - (len(tokens) - self.prompt_tokens)
        )
        guess = self.proposer.guess(min(most, left - 1))
        draft = tuple(takewhile(lambda token: token not in sampling.stop_token_ids, guess))
        return draft[: self.table.stretch(len(draft))]

    def resident(self, now: float) -> Resident:
        length = len(self.table.tokens)
        uncomputed = length - (self.table.computed or self.table.swapped)
        return Resident(
            self.request,
            self.attempt,
            self.gateway,
            self.phase,
            length,
            uncomputed,
            self.priority,
            now - self.arrival,
            length - self.prompt_tokens < self.alone_until,
            self.handoff_lease_s is not None,
            self.tenant,
        )

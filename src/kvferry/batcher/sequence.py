"""An attempt, as its instance holds it."""

from dataclasses import dataclass, field

from kvferry.blocks.table import BlockTable
from kvferry.protocol.messages import Finish, Phase, Resident, Run, Sampling


@dataclass(eq=False, slots=True)
class Sequence:
    request: str
    attempt: int
    gateway: str
    priority: int
    table: BlockTable
    phase: Phase = Phase.ARRIVING
    fetched_bytes: int = 0
    started: bool = False

    # These come with `Run`. Until then the sequence is only being warmed.
    sampling: Sampling = field(init=False)
    prompt_tokens: int = 0
    arrival: float = 0.0
    stays: bool = False
    alone: bool = False

    def prepare(self, run: Run, now: float) -> None:
        self.sampling = run.sampling
        self.prompt_tokens = run.prompt_tokens
        self.arrival = now - run.age_s
        self.stays = run.stays
        self.alone = run.alone

    def rank(self) -> tuple[int, float]:
        """Lower is served sooner and preempted later, so the oldest always makes progress."""
        return self.priority, self.arrival

    def finish(self) -> Finish | None:
        tokens = self.table.tokens
        if tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(tokens) - self.prompt_tokens >= self.sampling.max_tokens else None

    def resident(self, now: float) -> Resident:
        length = len(self.table.tokens)
        uncomputed = length - self.table.computed
        return Resident(
            self.request,
            self.attempt,
            self.gateway,
            self.phase,
            length,
            uncomputed,
            self.priority,
            now - self.arrival,
            self.alone,
        )

"""The interface of an engine that kvferry batches for, one step at a time, and of its memory."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.cache_groups import Entries
from kvferry.protocol.types import Capacity, Logprobs, LoraAdapter, SamplingParams

GrammarState = object
"""An engine's own form of one sequence's grammar. It is only a cache of the output so far."""

CompileGrammar = Callable[[str, list[int]], GrammarState]
"""Takes a grammar and the output so far. It is slow, and may be called during a step."""

AdapterWeights = object
"""An engine's own form of a LoRA adapter. It is unloaded when nothing refers to it."""


class SamplerInput(Struct, frozen=True, gc=False):
    """All that decides, with the logits, which token follows `tokens`."""

    tokens: list[int]
    prompt_tokens: int
    sampling: SamplingParams

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    @property
    def barred_tokens(self) -> frozenset[int]:
        too_early = len(self.tokens) - self.prompt_tokens < self.sampling.effective_min_tokens
        return self.sampling.stop_token_ids if too_early else frozenset()


class Chunk(Struct, frozen=True, gc=False):
    """One sequence's share of a step: compute the KV of `tokens[start:end]` into its `blocks`.

    The lists belong to the sequence, which leaves them alone until the step has finished.
    """

    tokens: list[int]
    start: int
    end: int
    blocks: list[int]
    prompt_tokens: int
    sampling: SamplingParams
    grammar_state: GrammarState | None = None
    draft: tuple[int, ...] = ()
    """A guess at the tokens after the last. Their KV is computed too, in case it is right."""
    groups: tuple[Entries, ...] = ()
    """For each of `Capacity.groups`, the entries that it reads and those that it writes.

    A window's are filed by the index of their block of tokens. A recurrent group reads the
    snapshot under `start`, unless that is 0, and writes the one under `end`.
    """
    filled: int = 0
    """`blocks` have the KV of this many tokens already, and may be shared, so it isn't written.

    It is past `start` where only the other groups have to be computed again.
    """
    adapter: AdapterWeights | None = None

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the end of its sequence, and so yields a token."""
        return self.end == len(self.tokens)

    @property
    def inputs(self) -> list[int]:
        return [*self.tokens[self.start : self.end], *self.draft]

    def sampler_inputs(self) -> list[SamplerInput]:
        """One for the position after its last token, and one after each draft token."""
        if not self.samples:
            return []
        guesses = ([*self.tokens, *self.draft[: n + 1]] for n in range(len(self.draft)))
        return [SamplerInput(t, self.prompt_tokens, self.sampling) for t in (self.tokens, *guesses)]

    def accepted(self, sampled: list[int]) -> list[int]:
        """The tokens that plain decoding would give: up to the first that the draft missed."""
        misses = (n for n, guess in enumerate(self.draft) if guess != sampled[n])
        return sampled[: next(misses, len(self.draft)) + 1]


def scratch_chunk(
    capacity: Capacity,
    tokens: list[int],
    start: int,
    end: int,
    sampling: SamplingParams,
    blocks: Iterator[int],
) -> Chunk:
    """A chunk for warming up or timing. It takes what it needs of `blocks`, whatever they hold."""
    size = capacity.block_size
    full = list(islice(blocks, blocks_for(end, size)))
    groups = []
    for group in capacity.groups:
        ends = group.needed(start, size) + group.written(start, end, size)
        keys = dict.fromkeys(group.key(one, size) for one in ends)
        groups.append({key: list(islice(blocks, group.width)) for key in keys})
    return Chunk(tokens, start, end, full, 1, sampling, groups=tuple(groups))


class StepOutput(Struct, frozen=True, gc=False):
    """What a chunk yields."""

    tokens: list[int]
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    """Why this one sequence can't go on."""


class Swap(NamedTuple):
    """A copy of one block, between the device and host memory."""

    to_host: bool
    device_block: int
    host_block: int


class BlockMemory(Protocol):
    """Blocks as opaque bytes. Safe to use during a step, on blocks that the step doesn't write."""

    @property
    def block_bytes(self) -> int: ...

    @property
    def is_on_host(self) -> bool: ...

    def view(self, block: int) -> Any:
        """The block where it lies: a memoryview on the host, and a tensor on a GPU."""

    def read(self, block: int) -> memoryview: ...

    def write(self, block: int, data: memoryview) -> None: ...


class Rank(Protocol):
    """An engine's place in an expert-parallel unit, and its means of finding the others."""

    index: int
    size: int
    host: str

    def share(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes:
        """Wait until some rank has shared it."""


class Lockstep(Protocol):
    """What ties an engine's steps to those of the other ranks."""

    on_call: Callable[[], object]
    """Called, on any thread, when another rank begins a step."""

    @property
    def is_behind(self) -> bool:
        """Whether the others wait for it to begin a step, if only an empty one."""

    @property
    def is_waiting(self) -> bool:
        """Whether its step waits for the others."""


class Engine(Protocol):
    @property
    def lockstep(self) -> Lockstep | None: ...

    @property
    def compile_grammar(self) -> CompileGrammar | None:
        """None unless it has the ability `grammar`."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def memory(self) -> BlockMemory: ...

    @property
    def host_memory(self) -> BlockMemory: ...

    def step(self, batch: list[Chunk]) -> list[StepOutput]:
        """Compute every chunk, and return each one's new tokens: none unless it `samples`.

        In lockstep it may raise `StrandedError`.
        """

    def load_adapter(self, adapter: LoraAdapter) -> AdapterWeights:
        """It is slow, may be called during a step, and raises `UsageError` at a bad adapter."""

    def swap(self, swaps: list[Swap]) -> None:
        """Make the copies, in order. A step may be running, on other blocks."""

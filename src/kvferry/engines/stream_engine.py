"""The interface of an engine that batches by itself, and streams each request's tokens."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from kvferry.kv.blocks import Blocks
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import Capacity, FinishReason, Logprobs, LoraAdapter, SamplingParams

SHORT_BLOCKS = 2
"""Loading blocks into an engine's cache takes it a step, so it is no quicker for this few."""
DIRECT_BACKEND = "kvtransfer-direct"
"""The name of a copy from device to device, in a request's summary."""


class Job(Struct, frozen=True, eq=False):
    """Continue `tokens`, of which all after the first `prompt_tokens` are earlier output."""

    root: BlockHash
    tokens: list[int]
    prompt_tokens: int
    sampling: SamplingParams
    trace: dict[str, str] = {}
    known_tokens: int = 0
    """The engine has had this many of them before, under the same root."""
    is_repeat: bool = False
    """Whether an earlier job of its attempt got as far as the engine."""
    adapter: LoraAdapter | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


class JobStarted(Struct, frozen=True):
    """The engine has started the job."""

    reused_tokens: int = 0


class Reused(Struct, frozen=True):
    """How many tokens were cached, from an engine that knows only after `JobStarted`."""

    tokens: int


class Computed(Struct, frozen=True):
    """The job is still prefilling, and the blocks of this many tokens can be read."""

    tokens: int


class Produced(Struct, frozen=True):
    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    embedding: bytes = b""
    """From an embedding model, in place of tokens: little-endian float32, with the `finish`."""


class JobFailed(Struct, frozen=True):
    """The job ended early, though the engine lives. It is `hopeless` if the engine refused it."""

    why: str
    hopeless: bool


JobEvent = JobStarted | Reused | Computed | Produced | JobFailed
OnJobEvent = Callable[[JobEvent], None]


class Prefix(Struct, frozen=True):
    """Tokens whose KV is wanted, but for the last one's."""

    root: BlockHash
    tokens: list[int]
    cached_tokens: int = 0
    """How many of them the engine is thought to have."""
    runs_next: bool = False
    """A job with these very tokens follows at once, so a partly filled block is of use too."""
    adapter: LoraAdapter | None = None


class BlockSource(Protocol):
    """A peer or the store. The hashes are the engine's own."""

    async def count(self, hashes: list[BlockHash]) -> int:
        """The length of the prefix of `hashes` that it holds."""

    def read(self, hashes: list[BlockHash]) -> Blocks: ...

    async def copy_directly(self, hashes: list[BlockHash], places: list[Any]) -> int:
        """Copies a prefix of them from device to device, if it can, and returns its length."""


class Preloaded(Struct, frozen=True):
    tokens: int
    """How many tokens' KV the engine has now."""
    copied_blocks: int


class EngineStats(Struct, frozen=True):
    """The load that the engine reports, which may include the work of other clients."""

    usage: float = 0.0
    """The share of its blocks that can't be evicted."""
    requests: int = 0
    steps: int = 0
    adapters: frozenset[str] = frozenset()
    """The digests of those that it has loaded."""
    is_fetching: bool = False
    """A job waits for an adapter's files, so a lack of progress isn't the engine's fault."""


@runtime_checkable
class StreamEngine(Protocol):
    """Any method may raise `EngineError`, and may be cancelled."""

    async def open(self, folder: str) -> Capacity:
        """Return once it can serve. `folder` is private, and is removed with the instance."""

    async def close(self) -> None:
        """Only for a process that goes on without it. It may never have opened."""

    async def probe(self) -> EngineStats:
        """Raises if the engine is gone, or if a job has just failed and any other would too."""

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
        """Returns after `on_event` has been given a finish."""

    async def pin_blocks(self, hashes: list[BlockHash]) -> list[memoryview]:
        """A copy of the longest prefix of `hashes` that it holds. This must not wait for a step."""

    def seal_tail(self, job: Job, tokens: int) -> None:
        """The job is about to be cancelled. Let the KV of this many of its tokens be read."""

    def runs_to_store(self, hashes: list[BlockHash]) -> list[list[BlockHash]]:
        """The engine's own hashes for consecutive blocks. A run is stored up to its first gap."""

    async def preload(self, prefix: Prefix, source: BlockSource) -> Preloaded:
        """Put the KV of `prefix` in its cache, as far as `source` supplies it."""


class WithoutKv:
    """That part of a `StreamEngine`, for one that neither gives nor takes blocks."""

    async def pin_blocks(self, hashes: list[BlockHash]) -> list[memoryview]:
        return []

    def seal_tail(self, job: Job, tokens: int) -> None:
        pass

    def runs_to_store(self, hashes: list[BlockHash]) -> list[list[BlockHash]]:
        return []

    async def preload(self, prefix: Prefix, source: BlockSource) -> Preloaded:
        return Preloaded(0, 0)

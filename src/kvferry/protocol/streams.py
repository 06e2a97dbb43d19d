"""What an instance asks of an engine that batches by itself, and streams each request's tokens."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from msgspec import Struct

from kvferry.protocol.keys import Key
from kvferry.protocol.terms import Capacity, Finish, Logprobs, Sampling

Blocks = AsyncGenerator[memoryview, None]
"""The bytes of one block after another."""
Lend = Callable[[list[Key]], AbstractAsyncContextManager[list[memoryview]]]
"""The blocks of the longest prefix of the keys that is held. They stay as they are meanwhile."""


class Job(Struct, frozen=True, eq=False):
    """Continue `tokens`, of which all after the first `prompt_tokens` are earlier output."""

    root: Key
    tokens: list[int]
    prompt_tokens: int
    sampling: Sampling
    trace: dict[str, str] = {}
    known_tokens: int = 0
    """The engine has had this many of them before, under the same root."""
    is_repeat: bool = False
    """Whether an earlier job of its attempt got as far as the engine."""

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


class Began(Struct, frozen=True):
    """The engine has taken the job up."""

    reused_tokens: int = 0


class Reused(Struct, frozen=True):
    """From an engine that says only after `Began` how many tokens it had in its cache."""

    tokens: int


class Computed(Struct, frozen=True):
    """It is still prefilling, and can lend the blocks of this many tokens."""

    tokens: int


class Produced(Struct, frozen=True):
    tokens: list[int]
    finish: Finish | None = None
    logprobs: list[Logprobs] | None = None


class Broke(Struct, frozen=True):
    """The job ended early, though the engine lives. It is `hopeless` if the engine refused it."""

    why: str
    hopeless: bool


News = Began | Reused | Computed | Produced | Broke
Tell = Callable[[News], None]


class Preloaded(Struct, frozen=True):
    tokens: int
    """How many tokens' KV the engine has now."""
    copied_blocks: int


class Gauge(Struct, frozen=True):
    """The engine's own word on its load, which may include the work of other clients."""

    usage: float = 0.0
    """The share of its blocks that can't be evicted."""
    requests: int = 0
    steps: int = 0


@runtime_checkable
class StreamEngine(Protocol):
    """Any of these may raise `EngineError`, and may be cancelled."""

    async def open(self, folder: str) -> Capacity:
        """Return once it can serve. `folder` is private, and is removed with the instance."""

    async def probe(self) -> Gauge:
        """Raises if the engine is gone, or if a job has just failed and any other would too."""

    async def generate(self, job: Job, tell: Tell) -> None:
        """Return after telling of a finish."""

    async def lend(self, keys: list[Key]) -> list[memoryview]:
        """A copy of the longest prefix of `keys` that it holds. This must not wait for a step."""

    async def preload(
        self, root: Key, tokens: list[int], fetch: Callable[[list[Key]], Blocks]
    ) -> Preloaded:
        """Put the full blocks of `tokens` in its cache, as far as another engine lends them."""

"""What an instance asks of its host, besides sending messages."""

from kvferry.engines.step_engine import Chunk, Swap
from kvferry.engines.stream_engine import Job, Prefix
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import LoraAdapter

STORE = "store"
"""The source that isn't a peer."""


class Step(Action, frozen=True):
    """Run the engine, then call `StepCore.stepped`."""

    batch: list[Chunk]


class Swaps(Action, frozen=True):
    """Make these copies before any later step, fetch or read of a block."""

    swaps: list[Swap]


class BackgroundSwaps(Action, frozen=True):
    """Make these after all earlier ones, while steps go on, then call `StepCore.swapped`.

    Later fetches and reads of blocks wait for them.
    """

    swaps: list[Swap]


class Compile(Action, frozen=True):
    """Compile the grammar while steps go on, then call `StepCore.compiled`."""

    attempt: int
    grammar: str
    output: list[int]


class LoadLora(Action, frozen=True):
    """Load it while steps go on, then call `StepCore.adapter_loaded` or `adapter_failed`."""

    adapter: LoraAdapter


class Fetch(Action, frozen=True):
    """Copy `hashes` from `source` into `blocks`, in order, then call `StepCore.fetched`."""

    attempt: int
    source: str
    hashes: list[BlockHash]
    blocks: list[int]


class Preload(Action, frozen=True):
    """Have the engine cache `prefix` from `source`, then call `StreamCore.preloaded`."""

    attempt: int
    source: str
    prefix: Prefix


class SealTail(Action, frozen=True):
    """Have the engine let the KV of this many tokens be read, before the job is aborted."""

    job: Job
    tokens: int


class AbortFetch(Action, frozen=True):
    """Cut a fetch short. Its blocks stay pinned until the host says that it is over."""

    attempt: int


class SaveToStore(Action, frozen=True):
    """See that the store has these blocks, if that is convenient."""

    hashes: list[BlockHash]

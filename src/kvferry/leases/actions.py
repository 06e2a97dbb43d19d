"""What an instance asks of its host, besides sending messages."""

from kvferry.protocol.engine import Chunk, Swap
from kvferry.protocol.keys import Key
from kvferry.protocol.roles import Action

STORE = "store"
"""The source that isn't a peer."""


class Step(Action, frozen=True):
    """Run the engine, then call `Stepped.stepped`."""

    batch: list[Chunk]


class Swaps(Action, frozen=True):
    """Make these copies before any later step, fetch or read of a block."""

    swaps: list[Swap]


class Compile(Action, frozen=True):
    """Make a guide while steps go on, then call `Stepped.compiled`."""

    attempt: int
    grammar: str
    output: list[int]


class Fetch(Action, frozen=True):
    """Copy `keys` from `source` into `blocks`, in order, then call `Stepped.fetched`."""

    attempt: int
    source: str
    keys: list[Key]
    blocks: list[int]


class Preload(Action, frozen=True):
    """Have the engine cache the blocks of `tokens` from `source`, then call `Relayed.preloaded`."""

    attempt: int
    source: str
    root: Key
    tokens: list[int]
    keys: list[Key]
    """One for each block at the end that the engine is thought to lack."""


class AbortFetch(Action, frozen=True):
    """Cut a fetch short. Its blocks stay pinned until the host says that it is over."""

    attempt: int


class Keep(Action, frozen=True):
    """See that the store has these blocks, if that is convenient."""

    keys: list[Key]

"""What an instance asks of its host, besides sending messages."""

from kvferry.protocol.engine import Chunk
from kvferry.protocol.keys import Key
from kvferry.protocol.roles import Action


class Step(Action, frozen=True):
    """Run the engine, then call `Residents.stepped`."""

    batch: list[Chunk]


class Fetch(Action, frozen=True):
    """Copy `keys` from `source` into `blocks`, in order, then call `Residents.fetched`."""

    attempt: int
    source: str
    keys: list[Key]
    blocks: list[int]


class AbortFetch(Action, frozen=True):
    """Cut a fetch short. Its blocks stay pinned until `Residents.fetched` says that it is over."""

    attempt: int

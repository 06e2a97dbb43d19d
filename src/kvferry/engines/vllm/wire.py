"""The messages between an instance and its vLLM's connectors, each of which has a Unix socket.

There is a connector in vLLM's scheduler, and one in each worker. Each answers calls in order, from
a thread of its own, so none waits for a step.
"""

import msgspec
from msgspec import Struct

from kvferry.engines.stream_engine import EngineStats
from kvferry.engines.vllm.cache.block_index import Location
from kvferry.engines.vllm.cache.pages import PageGroup
from kvferry.kv.transfer.nixl_agent import Card
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.types import SamplingParams


class RequestInfo(Struct, frozen=True):
    """Sent with a request over HTTP, as its `kv_transfer_params`."""

    tag: int
    root: BlockHash
    preloads: bool = False
    sampling: SamplingParams | None = None
    """If it is set, our sampler samples the tokens."""
    prompt_tokens: int = 0
    output: list[int] = []
    """The output of earlier attempts, if it isn't sent as a part of the prompt."""


class Frame(Struct, frozen=True, array_like=True, tag=True):
    pass


# From a connector, unasked.


class SchedulerHello(Frame, frozen=True):
    blocks: int
    groups: tuple[PageGroup, ...]
    max_sequences: int
    max_step_tokens: int
    max_length: int
    takes_output: bool
    """Its runner can start a request that has output already."""
    samples_by_position: bool
    loads_tails: bool
    """A request can start from a partly filled block."""
    why_not_movable: str


class WorkerHello(Frame, frozen=True):
    rank: int
    shard_bytes: int
    """The size of its shard of each page. It is 0 if the worker can't copy them."""
    layout: str
    replicas: int
    """How many consecutive ranks hold the same shard, as all do under MLA."""


class Offer(Frame, frozen=True):
    """Until `Loaded`, the request waits for the pages that take it from `start` to `end` tokens."""

    tag: int
    request: str
    start: int
    end: int
    locations: list[Location]


class Scheduled(Frame, frozen=True):
    tag: int
    reused_tokens: int


class Listed(Frame, frozen=True):
    """The blocks of this many tokens of a prompt can be read."""

    tag: int
    tokens: int


ConnectorEvent = Offer | Scheduled | Listed


# Calls, each followed by its answer.


class Locate(Frame, frozen=True):
    hashes: list[BlockHash]


class Located(Frame, frozen=True):
    places: list[tuple[Location, int]]
    """For a prefix of the hashes: the location, and a serial that changes if it is ever reused."""


class Measure(Frame, frozen=True):
    pass


class Measured(Frame, frozen=True):
    stats: EngineStats


class Read(Frame, frozen=True):
    locations: list[Location]


class ReadResult(Frame, frozen=True):
    data: list[memoryview]


class StageTail(Frame, frozen=True):
    """The pages that take a coming request from `start` to `end` tokens. Only workers get data."""

    tag: int
    start: int
    end: int
    data: list[memoryview] = []


class Staged(Frame, frozen=True):
    pass


class StartNixl(Frame, frozen=True):
    host: str
    protocol: str
    batch_pages: int
    timeout_s: float


class OpenPair(Frame, frozen=True):
    pair: int
    reader: Card | None = None


class Push(Frame, frozen=True):
    pair: int
    locations: list[Location]
    deadline: float
    """On the machine's monotonic clock."""


class Scatter(Frame, frozen=True):
    pair: int
    locations: list[Location]


NixlCall = StartNixl | OpenPair | Push | Scatter


class NixlResult(Frame, frozen=True):
    card: Card | None = None
    error: str = ""


# To the scheduler, with no answer.


class Unstage(Frame, frozen=True):
    tag: int


class ListTail(Frame, frozen=True):
    """Let the last pages of this many tokens be read, though they aren't full."""

    tag: int
    tokens: int


# To a worker, with no answer.


class Write(Frame, frozen=True):
    locations: list[Location]
    data: list[memoryview]


class Loaded(Frame, frozen=True):
    request: str
    missing: list[Location]


class ClosePair(Frame, frozen=True):
    pair: int


_Any = (
    SchedulerHello | WorkerHello | ConnectorEvent | Locate | Located | Measure | Measured
    | Read | ReadResult | StageTail | Staged | Unstage | ListTail | Write | Loaded
    | NixlCall | NixlResult | ClosePair
)  # fmt: skip
decode = msgspec.msgpack.Decoder(_Any).decode

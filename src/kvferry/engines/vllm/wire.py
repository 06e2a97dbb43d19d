"""The messages between an instance and its vLLM's connectors, each of which has a Unix socket.

There is a connector in vLLM's scheduler, and one in each worker. Each answers calls in order, from
a thread of its own, so none waits for a step.
"""

import msgspec
from msgspec import Struct

from kvferry.engines.stream_engine import EngineStats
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
    block_size: int
    max_sequences: int
    max_step_tokens: int
    max_length: int
    takes_output: bool
    """Its runner can start a request that has output already."""
    samples_by_position: bool
    why_not_movable: str | None


class WorkerHello(Frame, frozen=True):
    rank: int
    shard_bytes: int
    """The size of its shard of each block. It is 0 if the worker can't copy them."""
    layout: str


class Offer(Frame, frozen=True):
    """The request waits for `blocks`, which start at its block `first`, until `Loaded`."""

    tag: int
    request: str
    first: int
    blocks: list[int]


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
    places: list[tuple[int, int]]
    """For a prefix of the hashes: the block, and a serial that changes if it is ever reused."""


class Measure(Frame, frozen=True):
    pass


class Measured(Frame, frozen=True):
    stats: EngineStats


class Read(Frame, frozen=True):
    blocks: list[int]


class ReadResult(Frame, frozen=True):
    data: list[memoryview]


# To a worker, with no answer.


class Write(Frame, frozen=True):
    blocks: list[int]
    data: list[memoryview]


class Loaded(Frame, frozen=True):
    request: str
    missing: list[int]


_Any = (
    SchedulerHello | WorkerHello | ConnectorEvent | Locate | Located | Measure | Measured
    | Read | ReadResult | Write | Loaded
)  # fmt: skip
decode = msgspec.msgpack.Decoder(_Any).decode

"""Facts, as roles report them. What is counted or derived from them is up to each observer.

No event holds a request's text, and every duration was measured on one clock.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from kvferry.protocol.types import Reason, Tier

EventKind = Literal[
    "start", "ready", "drain", "stop", "death", "failover", "scale", "wait", "cordon", "uncordon",
    "lead", "slow", "recover", "fail", "rollout", "load", "unload",
]  # fmt: skip
Routes = Literal["api", "admin", "other"]
StoreOperation = Literal["query", "load", "reshape", "unload", "update"]


class Event(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


Report = Callable[[Event], None]


# From a gateway.


class Responded(Event, frozen=True):
    """An HTTP response has begun."""

    routes: Routes
    status: int
    tenant: str = ""


class FirstToken(Event, frozen=True):
    request: str
    ttft_s: float
    queue_s: float
    prompt_tokens: int
    reused_tokens: dict[Tier, int]


class Migration(Event, frozen=True):
    """A request went on in a new attempt, for whatever reason, or was meant to."""

    request: str
    reason: Reason
    outcome: Literal["completed", "abandoned", "failed"]
    source: str
    destination: str
    reused_tokens: int = 0
    computed_tokens: int = 0
    fetched_bytes: int = 0
    pause_s: float | None = None


class Preemption(Event, frozen=True):
    request: str
    instance: str
    swapped: bool


class AttemptTimes(Struct, frozen=True):
    instance: str
    reason: Reason
    began_s: float
    """Since its request arrived, as is the next."""
    ended_s: float
    reused_tokens: int
    computed_tokens: int


class RequestEnded(Event, frozen=True):
    request: str
    outcome: str
    """stop, length, or the code of its failure."""
    prompt_tokens: int
    output_tokens: int
    ttft_s: float | None
    latency_s: float
    token_s: float | None
    """The mean gap between its tokens."""
    attempts: list[AttemptTimes]
    arrived_at: float
    """In seconds since 1970, by its gateway's clock."""
    traceparent: str | None
    tracestate: str | None
    reused_tokens: dict[Tier, int] = {}
    """Of its prompt. `FirstToken` lacks these where an upstream tells them only at the end."""
    model: str = ""
    """Its adapter's name, or else its model's first."""
    tenant: str = ""

    @property
    def failed(self) -> bool:
        return self.outcome not in ("stop", "length", "cancelled")


class TenantsReloaded(Event, frozen=True):
    """The tenants file has changed. A refusal is repeated for as long as its cause lasts."""

    outcome: Literal["applied", "refused"]


# From an instance.


class StepTaken(Event, frozen=True):
    instance: str
    duration_s: float
    sequences: int
    tokens: int


class StoreLookup(Event, frozen=True):
    """An attempt lacked these blocks, and got `hit_blocks` of them from the store."""

    instance: str
    blocks: int
    hit_blocks: int
    block_size: int
    skipped: bool = False
    """Computing them was expected to be faster."""


class StoreUsed(Event, frozen=True):
    instance: str
    operation: StoreOperation
    duration_s: float
    blocks: int
    failed: bool


class StoreWriteDropped(Event, frozen=True):
    instance: str
    blocks: int


# From the supervisor.


class ClusterEvent(Event, frozen=True):
    time: str
    kind: EventKind
    instance: str
    """Or a gateway's or the scheduler's id, a unit, the cluster, or what is cordoned."""
    reason: str
    exit_code: int | None = None
    last_lines: tuple[str, ...] = ()
    replaces: str | None = None


class InstanceLoad(Struct, frozen=True):
    id: str
    state: str
    running: int
    waiting: int
    blocks_total: int
    blocks_held: int
    blocks_cached: int
    blocks_swapped: int


class TenantRequests(Struct, frozen=True):
    name: str
    queued: int
    running: int


class Snapshot(Event, frozen=True):
    """The whole cluster: once a second, and before each scrape."""

    time_s: float
    """On a clock that only goes forward."""
    queued: int
    instances: list[InstanceLoad]
    desired_instances: int = 0
    desired_by_model: dict[str, int] = {}
    tenants: list[TenantRequests] = []


class LinesDropped(Event, frozen=True):
    """The log or the records couldn't be written in time, or at all."""

    destination: str
    count: int


class EventsDropped(Event, frozen=True):
    """An observer was too slow, or down."""

    observer: str
    count: int

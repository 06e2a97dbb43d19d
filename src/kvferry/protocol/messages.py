"""Everything that one role says to another.

A request runs as a series of attempts. The scheduler gives an attempt its id when it reserves
blocks for it, and every later message about the attempt carries that id.

In these messages, `request` and `attempt` are ids, and an integer `tokens` is a count.
"""

import math
from typing import Any

from msgspec import Struct

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.costs import Costs, StepTimes
from kvferry.protocol.errors import Failure
from kvferry.protocol.types import (
    Context,
    Delta,
    IdlePrefix,
    InstanceInfo,
    Pool,
    PrefixTokens,
    Presence,
    ProcessInfo,
    Reason,
    Resident,
    SamplingParams,
    Tenant,
    Tier,
)
from kvferry.protocol.usage import Begun, TokensByAge, Used

VERSION = 7
"""Fields that are added at the end, with defaults, need no new version: older peers skip them."""

SCHEDULER = "scheduler"
"""What a role calls the scheduler that it follows. On links, every process goes by its id."""


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


# Between the two ends of any link.


class Hello(Message, frozen=True):
    """Opens a link. The first three fields keep their places in every version."""

    version: int
    fingerprint: str
    """An instance's. The other roles serve any model, and have none."""
    name: str
    instance: InstanceInfo | None = None
    address: str | None = None
    """Where it listens for links, if it does."""
    stamp: float | None = None
    """A scheduler or a supervisor picks one at its start. Of several, the earliest is followed."""
    process: ProcessInfo | None = None
    """From a role that stands alone, as no supervisor knows it yet."""


class Heartbeat(Message, frozen=True):
    pass


class Closed(Message, frozen=True):
    """Never sent. A role gets it in the peer's name when their link has closed."""


class CallRequest(Message, frozen=True):
    """A call from `protocol.control`. Without an id, it gets no reply."""

    id: int | None
    call: bytes


class CallReply(Message, frozen=True):
    id: int
    value: Any = None
    error: tuple[int, str, str | None, str | None] | None = None


# Gateway or instance to scheduler.


class FollowsAnother(Message, frozen=True):
    """Whether the sender has a link to an earlier scheduler. Until it says so, it has none."""

    is_so: bool


# Gateway to scheduler.


class ConnectedTo(Message, frozen=True):
    """The instances that this gateway has links to. Its requests can go nowhere else."""

    instances: frozenset[str]


class Submit(Message, frozen=True):
    """Queue a request. It gives its age, not its arrival, because the two clocks may differ."""

    request: str
    tokens: int
    priority: int
    age_s: float
    prefix_checkpoints: list[tuple[BlockHash, int]]
    already_accepted: bool = False
    has_output: bool = False
    is_prefilled: bool = False
    """Its blocks are held where it last ran."""
    alone: bool = False
    timeout_s: float = math.inf
    """The age at which it fails, if it is still queued."""
    pool: Pool = Pool()
    adapter: str = ""
    """Its adapter's digest."""
    tenant: Tenant | None = None


class Withdraw(Message, frozen=True):
    request: str


class UsageReport(Message, frozen=True):
    """Of tenants' requests: a few times a second, and at once when one ends."""

    requests: list[Used]


class EarlierUsage(Message, frozen=True):
    """What a new scheduler has to know of tenants. Requests that never ran are submitted again."""

    requests: list[Begun]
    recent_tokens: list[tuple[Tenant, TokensByAge]]


class Migrate(Message, frozen=True):
    """An operator wants this attempt's request elsewhere."""

    request: str
    attempt: int
    source: str
    tokens: int
    to: str | None


class PlaceAck(Message, frozen=True):
    """The gateway has finished with a `Place`: it started the attempt, or never will."""

    attempt: int
    started: bool


# Scheduler to gateway.


class Place(Message, frozen=True):
    """Blocks are reserved. If the attempt `replaces` one that is running, this is a migration."""

    request: str
    attempt: int
    instance: str
    stays: bool
    """Whether it waits on the instance for blocks, and not in the central queue."""
    replaces: int | None = None
    reason: Reason = Reason.DISPATCH
    is_handoff: bool = False
    """The attempt is to prefill, and to end with its first token."""
    queued_s: float = 0.0
    source: str | None = None
    """An instance that has more of its prefix, to fetch that from."""
    is_paced: bool = False


class Requeue(Message, frozen=True):
    """End this attempt and return its request to the queue."""

    request: str
    attempt: int
    reason: Reason


class DropLease(Message, frozen=True):
    """Give up the blocks that are prefetched or held for this attempt, unless it is to run."""

    request: str
    attempt: int


class Reject(Message, frozen=True):
    request: str
    failure: Failure


class CannotMigrate(Message, frozen=True):
    request: str
    why: str


# Gateway to instance.


class Prefetch(Message, frozen=True):
    """Allocate blocks for the whole context, and fetch its full blocks."""

    context: Context
    lease_s: float
    computed: int | None = None
    """How many of the tokens have their KV at the source, if that is still prefilling."""
    prompt_tokens: int = 0
    """The next turn may go on from the prompt, so a hybrid model's entries for it are fetched."""


class Run(Message, frozen=True):
    """Continue a request. One that `stays` waits here for blocks, and isn't refused."""

    context: Context
    prompt_tokens: int
    sampling: SamplingParams
    age_s: float
    stays: bool = False
    alone_until: int = 0
    """It has the instance to itself until its output has this many tokens."""
    handoff_lease_s: float | None = None
    """If given, stop after one token, and hold the blocks for this long."""
    trace: dict[str, str] = {}
    """The client's headers of W3C Trace Context."""
    is_paced: bool = False
    """Its prefill is cut by time, so that it doesn't stall the streams beside it."""
    keeps_prefix: bool = True
    """Whether a later request could reuse its blocks."""


class Stop(Message, frozen=True):
    """Produce no more tokens, and hold the blocks for the next attempt."""

    attempt: int
    lease_s: float


class Release(Message, frozen=True):
    """Forget an attempt, in whatever phase."""

    attempt: int


class Mailbox(Message, frozen=True):
    """With `--output-queue rayqueue` it follows `Hello`, and names the queue to write to."""

    queue: str
    slot: str


# Instance to gateway.


class Prefetched(Message, frozen=True):
    request: str
    attempt: int
    tokens: int
    failed: bool


class Refused(Message, frozen=True):
    """The instance has no blocks for this attempt, or has taken them back."""

    request: str
    attempt: int


class Started(Message, frozen=True):
    """The attempt is in its first step, and needs nothing more from its source."""

    request: str
    attempt: int
    reused_tokens: int
    fetched_bytes: int
    backend: str | None = None
    tiers: dict[Tier, int] = {}
    """How the reused tokens divide."""
    fetch_s: float = 0.0
    wait_s: float = 0.0
    """The rest of the time since its `Run`."""


class Prefilled(Message, frozen=True):
    """An attempt that will stop at its first token has computed this much on the way."""

    request: str
    attempt: int
    tokens: int


class Output(Message, frozen=True):
    """One step's tokens, for all of one gateway's requests."""

    deltas: list[Delta]


class Stopped(Message, frozen=True):
    request: str
    attempt: int


class Preempted(Message, frozen=True):
    """The attempt lost its blocks. Unless it stays, it has ended."""

    request: str
    attempt: int
    stays: bool = False
    swapped: bool = False


class Failed(Message, frozen=True):
    """The engine lives, but won't serve this request."""

    request: str
    attempt: int
    failure: Failure


# Scheduler to instance.


class ExportPrefix(Message, frozen=True):
    """An idle prefix is to move. It is named by the hash of its last block."""

    attempt: int
    prefix: BlockHash


class ImportPrefix(Message, frozen=True):
    """Prefetch it from `source`, and keep it as an idle prefix."""

    attempt: int
    prefix: PrefixTokens
    source: str


class DemotePrefix(Message, frozen=True):
    """Another instance has it now, so evict it first."""

    prefix: BlockHash


# Instance to scheduler.


class PrefixExported(Message, frozen=True):
    attempt: int
    prefix: PrefixTokens | None
    """None if it is no longer idle here."""


class Load(Message, frozen=True):
    """`seen_attempts` are those that came since the last report, even if they were refused."""

    blocks_held: int
    blocks_cached: int
    residents: list[Resident]
    seen_attempts: list[int]
    prefix_checkpoints: dict[BlockHash, Presence]
    """Those that have changed since the last report."""
    external_requests: int = 0
    """Requests that other clients have on the same engine. `blocks_held` includes theirs."""
    blocks_swapped: int = 0
    idle_prefixes: dict[BlockHash, IdlePrefix | None] = {}
    """Those that have come or gone since the last report."""
    costs: Costs | None = None
    """Those that it has measured again since the last report."""
    steps: list[StepTimes] = []
    """About once a second, those since the last time."""
    adapters: frozenset[str] | None = None
    """The digests of those that it has loaded, if they have changed since the last report."""

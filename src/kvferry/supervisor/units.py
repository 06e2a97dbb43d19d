"""What the controller knows of each unit, and of each of its processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from kvferry.protocol.admin import ShownState
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import PdRole, Pool, Reason, RoleName, Unit
from kvferry.scheduler.scaling import UnitLoad


class Lifecycle(StrEnum):
    """A process only moves down this list, and may skip steps."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    BROKEN = "broken"
    """Its unit has lost a rank. It lives on until its requests have left with their KV."""
    GONE = "gone"


class RestartPolicy(Enum):
    ALWAYS = auto()
    ONCE_READY = auto()
    """For an upstream that an operator added, perhaps by mistake."""
    ON_FAILURE = auto()
    """For the last unit of a version, which has to finish that version's requests."""
    NEVER = auto()
    BY_ITSELF = auto()
    """For a unit that stands alone. What takes its place registers as a new unit."""


@dataclass(eq=False)
class Member:
    """One process of a unit. A restart replaces it with a member that has a new id."""

    id: str
    index: int
    """Its replacement has the same."""
    state: Lifecycle = Lifecycle.STARTING
    ready_at: float | None = None
    hello: Hello | None = None
    disconnected_at: float | None = None

    @property
    def is_connected(self) -> bool:
        has_link = self.hello is not None and self.disconnected_at is None
        return has_link and self.state is not Lifecycle.GONE


@dataclass(eq=False)
class Incarnation:
    """The members of a unit from one start to the next."""

    members: list[Member]
    created_at: float
    follows_failure: bool = False
    started_at: float | None = None
    """When its processes began to run."""
    waits_for: str | None = None
    """Why they don't run yet."""
    is_overdue: bool = False
    """It waits for resources or for its upstream, and the cluster goes on without it."""
    was_drained: bool = False
    grace_s: float | None = None
    """How long its drain may take, if it has a limit of its own."""
    emptied: set[Member] = field(default_factory=set)
    rendezvous: dict[str, bytes] = field(default_factory=dict)
    """What its ranks tell each other while they load."""
    dead: list[Member] = field(default_factory=list)
    peers_lost: tuple[float, str] | None = None
    """When a rank said that it can't reach the others, and why."""
    stop_at: float = math.inf
    """The deadline of its drain or failover."""
    restart_at: float | None = None
    """Set once its processes have ended."""

    def has(self, *states: Lifecycle) -> bool:
        return any(member.state in states for member in self.members)

    @property
    def has_been_ready(self) -> bool:
        return all(member.ready_at is not None for member in self.members)

    @property
    def is_gone(self) -> bool:
        return all(member.state is Lifecycle.GONE for member in self.members)

    @property
    def departure_reason(self) -> Reason | None:
        if self.has(Lifecycle.BROKEN):
            return Reason.FAILOVER
        return Reason.DRAIN if self.has(Lifecycle.DRAINING) else None

    @property
    def drain_grace_s(self) -> float | None:
        return self.grace_s if self.departure_reason is Reason.DRAIN else None


@dataclass(eq=False)
class UnitState:
    """Instances that start and stop together. A gateway or the scheduler is a unit of one."""

    role: RoleName
    index: int
    current: Incarnation
    pd_role: PdRole = "mixed"
    is_upstream: bool = False
    restart_policy: RestartPolicy = RestartPolicy.ALWAYS
    pool: Pool = Pool()  # noqa: RUF009  It is frozen.
    failures: int = 0
    """How many incarnations in a row have failed early."""
    start_error: str | None = None
    """Why its last start failed, until it is ready."""
    unreachable: frozenset[str] = frozenset()
    """The members that the scheduler, or every gateway, has no link to."""

    @property
    def name(self) -> str:
        return f"u{self.index}"

    @property
    def members(self) -> list[Member]:
        return self.current.members

    @property
    def info(self) -> Unit:
        return Unit(self.members[0].id, len(self.members), self.pd_role)

    @property
    def is_retired(self) -> bool:
        return self.restart_policy in (RestartPolicy.NEVER, RestartPolicy.ON_FAILURE)

    @property
    def is_replaced(self) -> bool:
        """Once its current incarnation has stopped."""
        if self.restart_policy is RestartPolicy.ON_FAILURE:
            return bool(self.current.dead or self.current.peers_lost) and not self.start_error
        return self.restart_policy is RestartPolicy.ALWAYS

    @property
    def is_ready(self) -> bool:
        return all(self.shown_state(member) == "ready" for member in self.members)

    def load(self, held: Mapping[str, int]) -> UnitLoad:
        """`held` counts each instance's blocks."""
        return UnitLoad(self.pd_role, self.is_ready, sum(held.get(m.id, 0) for m in self.members))

    def shown_state(self, member: Member) -> ShownState:
        """What operators see, which also allows for links that are down."""
        if self.current.has(Lifecycle.BROKEN):
            return "broken"
        if member.ready_at is None:
            if self.is_upstream and (self.current.follows_failure or self.current.is_overdue):
                return "down"
            return "broken" if member.state is Lifecycle.GONE else "starting"
        if not member.is_connected or member.id in self.unreachable:
            return "broken"
        return "draining" if member.state is Lifecycle.DRAINING else "ready"

"""What the scheduler and the gateways are told of the controller's units."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec.structs import replace

from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.supervisor.units import Lifecycle, Member, UnitState


class StartProgress(Enum):
    """Of a cluster that is starting: how many of its models could serve, less those that failed."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


def start_progress(
    units: Sequence[UnitState], declared: Mapping[Pool, PoolStatus]
) -> StartProgress:
    def is_up(unit: UnitState) -> bool:
        return unit.current.is_overdue or unit.current.has_been_ready

    def could_serve(pool: Pool) -> bool:
        if not (own := [unit for unit in instances if unit.pool == pool]):
            return declared[pool].is_on_demand
        return any(map(is_up, own)) and all(is_up(unit) or unit.start_error for unit in own)

    instances = [unit for unit in units if unit.role == "instance"]
    failed = {pool for pool, status in declared.items() if status.failure}
    each = list(map(could_serve, {*declared, *(unit.pool for unit in instances)} - failed))
    if not (any(each) and all(is_up(unit) for unit in units if unit.role != "instance")):
        return StartProgress.NONE
    return StartProgress.ALL if all(each) else StartProgress.SOME


def membership_of(
    units: Sequence[UnitState],
    declared: Iterable[PoolStatus],
    adapters: Iterable[LoraAdapter],
    last: Membership,
    has_been_ready: bool,
) -> Membership:
    """A pool that is `declared` is listed even while it has no instance."""
    instances = [(unit, m) for unit in units if unit.role == "instance" for m in unit.members]
    schedulers = (m.hello for unit in units if unit.role == "scheduler" for m in unit.members)
    statuses = {status.pool: status for status in declared}
    by_pool: dict[Pool, list[Member]] = {pool: [] for pool in statuses}
    for unit, member in instances:
        # One that has lost only its link to the supervisor serves on, until it is given up.
        if member.hello and member.state is not Lifecycle.GONE:
            by_pool.setdefault(unit.pool, []).append(member)
    longest = {status.pool: status.longest for status in last.pools}
    pools = (
        _with_members(statuses.get(pool, PoolStatus(pool)), members, longest.get(pool, 0))
        for pool, members in by_pool.items()
    )
    return Membership(
        next((hello.address for hello in schedulers if hello), None),
        {m.id: str(m.hello.address) for some in by_pool.values() for m in some if m.hello},
        {m.id: reason for unit, m in instances if (reason := unit.current.departure_reason)},
        tuple(pools),
        has_been_ready,
        {m.id: s for unit, m in instances if (s := unit.current.drain_grace_s) is not None},
        tuple(adapters),
    )


def _with_members(status: PoolStatus, members: list[Member], last_longest: int) -> PoolStatus:
    infos = (m.hello.instance for m in members if m.hello and m.is_connected)
    longest = min((info.capacity.longest for info in infos if info), default=last_longest)
    return replace(status, instances=frozenset(m.id for m in members), longest=longest)

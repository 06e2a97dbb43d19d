"""What the scheduler and the gateways are told of the controller's units."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.supervisor.units import Lifecycle, Member, UnitState


def membership_of(
    units: Sequence[UnitState],
    declared: Iterable[PoolStatus],
    adapters: Iterable[LoraAdapter],
    last: Membership,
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
    has_started = bool(instances or statuses) and all(
        unit.current.is_overdue or all(m.ready_at is not None for m in unit.members)
        for unit in units
    )
    return Membership(
        next((hello.address for hello in schedulers if hello), None),
        {m.id: str(m.hello.address) for some in by_pool.values() for m in some if m.hello},
        {m.id: reason for unit, m in instances if (reason := unit.current.departure_reason)},
        tuple(pools),
        last.has_been_ready or has_started,
        {m.id: s for unit, m in instances if (s := unit.current.drain_grace_s) is not None},
        tuple(adapters),
    )


def _with_members(status: PoolStatus, members: list[Member], last_longest: int) -> PoolStatus:
    infos = (m.hello.instance for m in members if m.hello and m.is_connected)
    longest = min((info.capacity.longest for info in infos if info), default=last_longest)
    return replace(status, instances=frozenset(m.id for m in members), longest=longest)

"""Which faults the roles get, from the seed, and whom each of them hits."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import StrEnum
from random import Random
from typing import Any

from kvferry.bench.soak.plan import FROZEN_S, MemberStatus, TimedFault, gap_s, picked, units_of

_LEAST_HEALTHY_UNITS = 3


class RoleFaultKind(StrEnum):
    KILL = "kill"
    FREEZE = "freeze and kill"
    THAW = "freeze and thaw"
    TERMINATE = "terminate"
    RESTART = "drain and restart"
    RESTART_ALL = "rolling restart"


class Target(StrEnum):
    INSTANCE = "instance"
    GATEWAY = "gateway"
    LEADER = "leader"
    STANDBY = "standby"
    SCHEDULERS = "both schedulers"


CALLS = RoleFaultKind.RESTART, RoleFaultKind.RESTART_ALL
SIGNALS = tuple(kind for kind in RoleFaultKind if kind not in CALLS)


@dataclass(frozen=True)
class RoleFault(TimedFault):
    kind: RoleFaultKind
    target: Target
    pick: float
    frozen_s: float


@dataclass(frozen=True)
class Situation:
    status: dict[str, Any]
    """From `/admin/instances`."""
    unhit: Set[int]
    """The pids of the processes that no fault is under way on."""
    gateways: int
    spared_gateway: int
    spared_instance: int
    spares_all_roles: bool
    """Until then, the leader may be ended, and a rolling restart takes the spared instance too."""


def faults(seed: int, part: int, mean_gap_s: float) -> Iterator[RoleFault]:
    """Each round hits every target once, and four rounds bring each signal to each target."""
    random = Random(f"role faults {seed} {part}")
    while True:
        decks = {target: random.sample(SIGNALS, len(SIGNALS)) for target in Target}
        for call in random.sample(CALLS, len(SIGNALS), counts=(len(SIGNALS) - 1, 1)):
            round = [(deck.pop(), target) for target, deck in decks.items()]
            round.append((call, Target.INSTANCE))
            for kind, target in random.sample(round, len(round)):
                gap, frozen_s = gap_s(random, mean_gap_s), random.uniform(*FROZEN_S)
                yield RoleFault(gap, kind, target, random.random(), frozen_s)


def hits(fault: RoleFault, now: Situation) -> list[tuple[MemberStatus, RoleFaultKind]]:
    """Who gets what. Empty while the fault has to wait. One that is spared is only ever thawed."""
    if fault.target is Target.INSTANCE:
        return _instance_hits(fault, now)
    if fault.target is Target.GATEWAY:
        gateways = [one for one in now.status["gateways"] if _is_healthy([one], now)]
        is_harmless = fault.kind is RoleFaultKind.THAW
        able = [one for one in gateways if is_harmless or one["pid"] != now.spared_gateway]
        chosen = picked(able, fault.pick) if len(gateways) == now.gateways else None
        return [(chosen, fault.kind)] if chosen else []
    leader, standbys = now.status["scheduler"], now.status["standby_schedulers"]
    if not (standbys and _is_healthy([leader, *standbys], now)):
        return []
    # The earliest leads, so one that is never ended leads whenever it can be reached.
    both = [
        (leader, RoleFaultKind.THAW if now.spares_all_roles else fault.kind),
        (standbys[0], fault.kind),
    ]
    return {Target.LEADER: both[:1], Target.STANDBY: both[1:]}.get(fault.target, both)


def _instance_hits(fault: RoleFault, now: Situation) -> list[tuple[MemberStatus, RoleFaultKind]]:
    units, kind = list(units_of(now.status).values()), fault.kind
    healthy = [unit for unit in units if _is_healthy(unit, now)]
    if len(healthy) < _LEAST_HEALTHY_UNITS:
        return []
    if kind is RoleFaultKind.RESTART_ALL:
        if not now.spares_all_roles:
            return [(one, kind) for one in now.status["instances"]] if healthy == units else []
        kind = RoleFaultKind.RESTART

    def may_hit(unit: list[MemberStatus]) -> bool:
        """A unit of several starts again if a member is frozen for long."""
        is_harmless = kind is RoleFaultKind.THAW and len(unit) == 1
        return is_harmless or all(one["pid"] != now.spared_instance for one in unit)

    chosen = picked([one for unit in filter(may_hit, healthy) for one in unit], fault.pick)
    return [(chosen, kind)] if chosen else []


def _is_healthy(members: list[MemberStatus], now: Situation) -> bool:
    return all(one["state"] == "ready" and one["pid"] in now.unhit for one in members)

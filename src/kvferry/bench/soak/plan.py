"""Which faults a soak has, from its seed, and whom each of them hits."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate
from random import Random
from typing import Any, TypeVar

from kvferry.scheduler.scaling import UnitLoad, next_to_go
from kvferry.scheduler.settings import SchedulerSettings

T = TypeVar("T")
MemberStatus = dict[str, Any]
"""An instance or the scheduler, as `/admin/instances` describes it."""

UNITS = 4
"""The units at the start and at each rest. In between there may be one more, or one fewer."""
SPARED = "u0"
"""No fault hits this unit, so that some instances live long enough to show a leak."""
LEAST_GAP_S = 1.0
"""A request fails by design if three instances die on it between two of its tokens."""
FROZEN_S = 0.3, 8.0
"""From well before the heartbeat's timeout until after the server would have killed it."""
_SCHEDULER_SHARE = 0.25


class FaultKind(StrEnum):
    KILL = "kill"
    FREEZE = "freeze"
    THAW = "freeze and thaw"
    RESTART = "drain and restart"
    REMOVE = "drain and remove"
    SCALE_OUT = "scale out"
    SCALE_IN = "scale in"


_DECK = *FaultKind, FaultKind.KILL, FaultKind.SCALE_OUT
_GROWTH = {FaultKind.SCALE_OUT: 1, FaultKind.SCALE_IN: -1, FaultKind.REMOVE: -1}


@dataclass(frozen=True)
class TimedFault:
    gap_s: float
    """The time since the previous fault."""


@dataclass(frozen=True)
class Fault(TimedFault):
    kind: FaultKind
    units: int
    """How many units there are afterwards."""
    pick: float
    """Which of the possible targets it hits, from 0 to 1."""
    frozen_s: float


def gap_s(random: Random, mean_s: float) -> float:
    return random.uniform(LEAST_GAP_S, 2 * mean_s - LEAST_GAP_S)


def faults(seed: int, part: int, mean_gap_s: float) -> Iterator[Fault]:
    """Endless faults, dealt from a shuffled deck so that even a short soak has each kind."""
    random = Random(f"faults {seed} {part}")
    while True:
        deck = random.sample(_DECK, len(_DECK))
        growths = list(accumulate(_GROWTH.get(kind, 0) for kind in deck))
        if max(map(abs, growths)) <= 1:
            for kind, growth in zip(deck, growths, strict=True):
                gap, frozen_s = gap_s(random, mean_gap_s), random.uniform(*FROZEN_S)
                yield Fault(gap, kind, UNITS + growth, random.random(), frozen_s)


def target(fault: Fault, status: dict[str, Any], hit: Set[str], server: int) -> MemberStatus | None:
    """None while it has to wait. `hit` holds the ids of those that are dead, frozen or leaving."""
    scheduler, pick = status["scheduler"], fault.pick
    if (
        fault.kind in (FaultKind.KILL, FaultKind.FREEZE, FaultKind.THAW)
        and scheduler["pid"] != server
    ):
        if pick < _SCHEDULER_SHARE:
            return scheduler if _is_healthy([scheduler], hit) else None
        pick = (pick - _SCHEDULER_SHARE) / (1 - _SCHEDULER_SHARE)
    units = [unit for name, unit in units_of(status).items() if name != SPARED]
    return picked([member for unit in units if _is_healthy(unit, hit) for member in unit], pick)


def may_scale_in(status: dict[str, Any]) -> bool:
    """The server chooses who goes. This is whether it would pass the spared unit over, even if
    that lost half of its load on the way."""
    units = {
        name: unit for name, unit in units_of(status).items() if unit[0]["state"] != "draining"
    }
    loads = [
        UnitLoad(
            unit[0]["role"],
            _is_healthy(unit, set()),
            sum(member["blocks_held"] for member in unit) // (2 if name == SPARED else 1),
        )
        for name, unit in units.items()
    ]
    return bool(units) and list(units)[next_to_go(loads, SchedulerSettings())] != SPARED


def picked(candidates: list[T], pick: float) -> T | None:
    return candidates[int(pick * len(candidates))] if candidates else None


def units_of(status: dict[str, Any]) -> dict[str, list[MemberStatus]]:
    units: dict[str, list[MemberStatus]] = {}
    for member in status["instances"]:
        units.setdefault(member["unit"], []).append(member)
    return units


def _is_healthy(unit: list[MemberStatus], hit: Set[str]) -> bool:
    return all(member["state"] == "ready" and member["id"] not in hit for member in unit)

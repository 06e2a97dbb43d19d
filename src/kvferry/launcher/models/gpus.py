"""Dividing GPUs among models. It has no I/O.

An instance takes `1 / sharers` of the memory of each of its GPUs, and no GPU is promised more than
it has.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import cycle
from typing import NamedTuple

from kvferry.engines.plan import DeviceAssignment
from kvferry.protocol.errors import UsageError, counted

_MOST_SHARERS = 8
"""Unless the operator asks for smaller shares."""


@dataclass(frozen=True)
class GpuDemand:
    """What one model asks for."""

    instances: int
    """How many it starts with, which may be none."""
    unit_size: int = 1
    gpus_each: int = 1
    sharers: int | None = None
    """If the operator has fixed its share."""
    device: str | None = None
    """If the operator has named its GPU."""


class GpuShare(NamedTuple):
    sharers: int
    first: list[DeviceAssignment]
    """A place for each instance that it starts with."""


def divide_gpus(demands: Mapping[str, GpuDemand], gpus: int) -> dict[str, GpuShare]:
    """Instances get whole GPUs if those suffice. If not, the last models get smaller shares first.

    Models that start with no instance take turns, in room that is left for any one of them.
    """
    sharers = {name: demand.sharers or 1 for name, demand in demands.items()}
    flexible = [n for n, demand in demands.items() if not demand.sharers and demand.gpus_each == 1]
    turns = cycle(reversed(flexible))
    while (shares := _placed(demands, sharers, gpus)) is None:
        if not (name := next(turns, None)) or sharers[name] == _MOST_SHARERS:
            needs = (_describe(name, demands[name], sharers[name]) for name in demands)
            raise UsageError(
                f"The models don't fit on {counted(gpus, 'GPU')}: {'; '.join(needs)}. Give them "
                "fewer instances or a smaller gpus-per-instance, or put one on `device: cpu`."
            )
        sharers[name] += 1
    return shares


def fitting(
    candidates: Iterable[DeviceAssignment], taken: Iterable[DeviceAssignment]
) -> list[DeviceAssignment]:
    """In their order, those for which there is memory beside `taken` and the earlier ones."""
    used, found = _memory_used(taken), []
    for one in candidates:
        if all(used[device] + Fraction(1, one.sharers) <= 1 for device in one.devices):
            for device in one.devices:
                used[device] += Fraction(1, one.sharers)
            found.append(one)
    return found


def packed(
    candidates: Iterable[DeviceAssignment], taken: Sequence[DeviceAssignment]
) -> list[DeviceAssignment]:
    """As `fitting`, with the fullest GPUs first, which leaves whole ones to other models."""
    used = _memory_used(taken)
    return fitting(sorted(candidates, key=lambda one: -sum(used[d] for d in one.devices)), taken)


def shared_by(groups: Iterable[DeviceAssignment], sharers: int) -> list[DeviceAssignment]:
    """Every place that an instance could have on these groups of GPUs."""
    return [replace(group, sharers=sharers) for group in groups for _ in range(sharers)]


def _placed(
    demands: Mapping[str, GpuDemand], sharers: Mapping[str, int], gpus: int
) -> dict[str, GpuShare] | None:
    def hardest_first(name: str) -> tuple[bool, bool, int, int]:
        demand = demands[name]
        return not demand.instances, not demand.device, -demand.gpus_each, sharers[name]

    shares: dict[str, GpuShare] = {}
    taken: list[DeviceAssignment] = []
    for name in sorted(demands, key=hardest_first):
        demand = demands[name]
        free = packed(shared_by(_groups(demand, gpus), sharers[name]), taken)
        if len(free) < (demand.instances or demand.unit_size):
            return None
        shares[name] = GpuShare(sharers[name], free[: demand.instances])
        taken += shares[name].first
    return shares


def _groups(demand: GpuDemand, gpus: int) -> list[DeviceAssignment]:
    """As the engines group them."""
    names = [name for n in range(gpus) if demand.device in (None, name := f"cuda:{n}")]
    size = demand.gpus_each
    firsts = range(0, len(names) - size + 1, size)
    return [DeviceAssignment(tuple(names[first : first + size])) for first in firsts]


def _memory_used(assignments: Iterable[DeviceAssignment]) -> dict[str, Fraction]:
    used = defaultdict[str, Fraction](Fraction)
    for one in assignments:
        for device in one.devices if one.gpus else ():
            used[device] += Fraction(1, one.sharers)
    return used


def _describe(name: str, demand: GpuDemand, sharers: int) -> str:
    count = counted(demand.instances or demand.unit_size, "instance")
    what = demand.device or counted(demand.gpus_each, "GPU")
    return f"{name} needs {count} on {f'1/{sharers} of ' if sharers > 1 else ''}{what} each"

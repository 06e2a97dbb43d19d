"""How many units a cluster has, which P/D role each takes, and which go when there are too many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.protocol.errors import UsageError, counted
from kvferry.protocol.types import PdRole
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings


@dataclass(frozen=True)
class InstanceCounts:
    """In instances."""

    unit: int
    least: int
    first: int
    most: int

    @classmethod
    def of(
        cls, instances: int | None, default: int, size: SizeSettings, scheduling: SchedulerSettings
    ) -> "InstanceCounts":
        """`default` is for when none of the three is given."""
        unit, least, most = size.unit_size, size.min_instances, size.max_instances
        first = instances or (least if least is not None else unit if most else default)
        least_kept = first if least is None else least
        sizes = cls(unit, least_kept, first, most or max(first, least_kept, unit))
        given = {"--min-instances": least, "--max-instances": most, "--instances": first}
        for flag, count in given.items():
            if count and count % unit:
                raise UsageError(
                    f"Whole units of {unit} can't be made of {counted(count, 'instance')}. "
                    f"Give {flag} a multiple of --unit-size."
                )
        if least and most and least > most:
            raise UsageError(f"--min-instances is {least}, more than --max-instances, {most}.")
        if not sizes.least <= first <= sizes.most:
            bound = f"--min-instances {least}" if first < sizes.least else f"--max-instances {most}"
            raise UsageError(f"--instances {first} is out of bounds, with {bound}.")
        _ = scheduling.prefill_share
        if scheduling.disaggregate != "off" and sizes.most < 2 * unit:
            raise UsageError(
                f"--disaggregate needs a unit for each side, so at least {2 * unit} --instances."
            )
        return sizes

    @property
    def first_started(self) -> int:
        """Where it begins at zero, that is the unit which its first request starts."""
        return self.first or self.unit

    @property
    def autoscales(self) -> bool:
        return self.least < self.most

    def check(self, instances: int) -> None:
        """Whether an operator may scale to that many."""
        if instances < 1 and self.least:
            raise UsageError(
                f"Can't scale to {instances}. The count must be >= 1, unless --min-instances is 0."
            )
        if instances % self.unit:
            raise UsageError(
                f"Can't scale to {instances}. Give a multiple of --unit-size, {self.unit}."
            )
        if self.autoscales and not self.least <= instances <= self.most:
            raise UsageError(
                f"Can't scale to {instances}. The autoscaler keeps from {self.least} to "
                f"{self.most} (--min-instances, --max-instances)."
            )


class UnitLoad(NamedTuple):
    """A unit that could be removed."""

    pd_role: PdRole
    is_ready: bool
    blocks_held: int


def next_pd_role(pd_roles: Sequence[PdRole], settings: SchedulerSettings) -> PdRole:
    """The P/D role for one more unit."""
    if settings.disaggregate == "off":
        return "mixed"
    lacks_prefill = pd_roles.count("prefill") < prefill_units(len(pd_roles) + 1, settings)
    return "prefill" if lacks_prefill else "decode"


def next_to_go(units: Sequence[UnitLoad], settings: SchedulerSettings) -> int:
    """The index of the unit to remove: of a P/D role that can spare one, unready or emptiest."""
    prefill = sum(unit.pd_role == "prefill" for unit in units)
    spare = "prefill" if prefill > prefill_units(len(units) - 1, settings) else "decode"
    ranks = [(unit.pd_role != spare, unit.is_ready, unit.blocks_held) for unit in units]
    return min(reversed(range(len(units))), key=ranks.__getitem__)


def prefill_units(units: int, settings: SchedulerSettings) -> int:
    """As near to the ratio as leaves each P/D role one unit."""
    return max(1, min(units - 1, round(units * settings.prefill_share)))

"""Replacing a model's units with those of another version, one at a time. It has no I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvferry.protocol.types import Pool
from kvferry.scheduler.scaling import next_to_go
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.supervisor.units import UnitState

_NO_ROOM = (
    "No device is free for a unit of it, and draining the model's only unit would stop the model. "
    "Free a device first."
)


class AddUnit(NamedTuple):
    """Add one, and pass it to `on_added`."""

    pool: Pool


class RemoveUnit(NamedTuple):
    unit: UnitState
    is_last: bool = False
    """Its requests have no other unit of their version, and so finish in place."""


class RollingUpdate:
    """It has one spare unit at most. At a failure, the same steps lead back to the old version."""

    def __init__(
        self, old: Pool, new: Pool, had: int, wanted: int, settings: SchedulerSettings
    ) -> None:
        """`had` and `wanted` count units."""
        self.target = new
        self.failure: str | None = None
        """Why it turned back."""
        self.second_failure: str | None = None
        """Why it couldn't make the old version whole again."""
        self.is_done = False
        self._old, self._had, self._wanted = old, had, wanted
        self._settings = settings
        self._spare_units = 1
        self._starting: UnitState | None = None
        """The unit that it added last, until that is ready."""

    def on_added(self, unit: UnitState) -> None:
        self._starting = unit

    def give_up(self, cause: str) -> None:
        if self.failure:
            self.second_failure = cause
        else:
            self.failure, self.target, self._wanted = cause, self._old, self._had

    def next_step(
        self, units: Sequence[UnitState], held: Mapping[str, int], *, has_room: bool
    ) -> AddUnit | RemoveUnit | None:
        """None while it waits, and once it is done.

        `units` are the model's, including those that are being removed. `held` counts each
        instance's blocks, and `has_room` says whether devices are free for one more unit.
        """
        kept = [unit for unit in units if not unit.is_retired]
        if (starting := self._starting) and (starting.is_ready or starting not in kept):
            self._starting = starting = None
        if starting and starting.current.waits_for and len(kept) > max(1, self._wanted):
            self._spare_units = 0  # Only Ray knew that there is no room for a spare one.
            return RemoveUnit(starting)
        if cause := next(filter(None, (_failure(u) for u in kept if u.pool == self.target)), None):
            self.give_up(cause)
        if starting and (self.second_failure or starting.pool != self.target):
            return RemoveUnit(starting)
        if self.second_failure:
            self.is_done = True
            return None
        return self._replace(kept, len(units) - len(kept), held, has_room)

    def _replace(
        self, kept: list[UnitState], leaving: int, held: Mapping[str, int], has_room: bool
    ) -> AddUnit | RemoveUnit | None:
        arrived = [unit for unit in kept if unit.pool == self.target]
        outgoing = [unit for unit in kept if unit.pool != self.target]
        is_settled = not any(unit.current.departure_reason for unit in outgoing)
        if leaving or not (is_settled and all(unit.is_ready for unit in arrived)):
            return None
        if outgoing and (len(kept) > self._wanted or len(arrived) >= self._wanted):
            return self._removal(outgoing, held)
        if len(arrived) >= self._wanted:
            self.is_done = True
            return None
        if has_room and len(kept) < self._wanted + self._spare_units:
            return AddUnit(self.target)
        if outgoing and (len(kept) > 1 or outgoing[0].start_error):
            return self._removal(outgoing, held)
        self.give_up(_NO_ROOM)
        return self.next_step(kept, held, has_room=has_room)

    def _removal(self, outgoing: list[UnitState], held: Mapping[str, int]) -> RemoveUnit:
        """The emptiest goes first, so that migration packs the requests onto the others."""
        unit = outgoing[next_to_go([one.load(held) for one in outgoing], self._settings)]
        has_peer = any(one.pool == unit.pool for one in outgoing if one is not unit)
        return RemoveUnit(unit, is_last=not (has_peer or unit.start_error))


def _failure(unit: UnitState) -> str | None:
    waits_for = unit.current.waits_for
    is_stuck = waits_for and unit.current.is_overdue
    return f"It can't be placed, as {waits_for}." if is_stuck else unit.start_error

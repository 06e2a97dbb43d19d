"""Replacing every unit in turn, so that two are never down at once."""

from kvferry.supervisor.units import Incarnation, Lifecycle, UnitState


class RollingRestart:
    """It stops at the first replacement that fails, which leaves the other units serving."""

    def __init__(self, units: list[UnitState]) -> None:
        self.replaced: list[str] = []
        self.failed_at: UnitState | None = None
        self.is_done = False
        self._to_replace = {u: u.current for u in units if u.members[0].ready_at is not None}
        self._awaited: dict[UnitState, Incarnation] = {}

    def next_to_drain(self, units: list[UnitState]) -> UnitState | None:
        """`units` are those that the cluster keeps. Returns None while any is down."""
        down = [
            u for u in units if not u.is_ready and (u in self._awaited or not u.current.is_overdue)
        ]
        self._awaited = {unit: self._awaited[unit] for unit in down if unit in self._awaited}
        for unit in down:
            if awaited := self._awaited.get(unit):
                if awaited.is_overdue or awaited.has(Lifecycle.BROKEN, Lifecycle.GONE):
                    self.failed_at, self.is_done = unit, True
            elif unit.current.has(Lifecycle.STARTING):
                self._awaited[unit] = unit.current
            elif any(m.state is Lifecycle.READY and m.id in unit.unreachable for m in unit.members):
                self.failed_at, self.is_done = unit, True  # Nothing would ever replace it.
        if down:
            return None
        for unit, incarnation in list(self._to_replace.items()):
            del self._to_replace[unit]
            if unit in units and unit.current is incarnation:
                self.replaced += [member.id for member in incarnation.members]
                return unit
        self.is_done = True
        return None

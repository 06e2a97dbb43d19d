"""What the registered instances say that they serve. Where they differ, the newest holds."""

from kvferry.protocol.control import HeldAdapters, PoolStatus
from kvferry.protocol.types import LoraAdapter, Pool, ProcessInfo
from kvferry.supervisor.units import UnitState


class Catalog:
    def __init__(self) -> None:
        self.units: dict[UnitState, ProcessInfo] = {}
        """What one member of each said of itself."""

    def names(self) -> dict[str, str]:
        """From each name of a model to its first, in alphabetical order."""
        infos = sorted(self.units.values(), key=lambda info: info.model)
        first = {info.model: info.model for info in infos}
        return first | {a: info.model for info in infos for a in info.aliases if a not in first}

    def newest_instance(self, pool: Pool) -> str | None:
        units = (unit for unit in reversed(self._loaded()) if unit.pool == pool)
        return next((m.id for unit in units for m in unit.members if m.is_connected), None)

    def lora_modules(self) -> dict[str, LoraAdapter]:
        return {one.name: one for unit in self._loaded() for one in self.units[unit].adapters}

    def adapters(self, held: HeldAdapters) -> dict[str, LoraAdapter]:
        """What operators decided overrides the instances' flags. No adapter hides a model."""
        found = {n: one for n, one in self.lora_modules().items() if n not in held.unloaded}
        names = self.names()
        found |= {one.name: one for one in held.loaded if one.model in names}
        return {name: found[name] for name in sorted(found) if name not in names}

    def pools(self, held: HeldAdapters) -> dict[Pool, PoolStatus]:
        """Each version's --lora-modules, which may have been trained for its weights alone."""
        served = self.adapters(held).keys() - {one.name for one in held.loaded}
        models = {name: one.model for name, one in self.lora_modules().items() if name in served}
        own: dict[Pool, dict[str, LoraAdapter]] = {}
        for unit in self._loaded():
            for one in self.units[unit].adapters:
                if models.get(one.name) == one.model:
                    own.setdefault(unit.pool, {})[one.name] = one
        return {pool: PoolStatus(pool, adapters=adapters) for pool, adapters in own.items()}

    def clashes(self, info: ProcessInfo) -> dict[str, str]:
        """Those of its names that another model has too, each with that model."""
        others = (other for other in self.units.values() if other.model != info.model)
        return {name: other.model for other in others for name in _names(other) & _names(info)}

    def _loaded(self) -> list[UnitState]:
        """Oldest first. A unit that fails to load must change nothing."""
        units = (u for u in self.units if not u.current.is_gone and any(m.hello for m in u.members))
        return sorted(units, key=lambda unit: self.units[unit].started_at)


def _names(info: ProcessInfo) -> set[str]:
    return {info.model, *info.aliases, *(adapter.name for adapter in info.adapters)}

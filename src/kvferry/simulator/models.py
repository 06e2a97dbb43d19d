"""A model of a simulated cluster."""

from dataclasses import dataclass

from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import Profile
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.settings import SizeSettings
from kvferry.simulator.world import WorldSettings


@dataclass(frozen=True)
class SimulatedModel:
    name: str
    profile: Profile
    engine: EngineSettings
    size: SizeSettings
    sizes: InstanceCounts
    adapter_names: tuple[str, ...] = ()

    @classmethod
    def only(cls, settings: WorldSettings, instances: int) -> "SimulatedModel":
        sizes = InstanceCounts.of(instances, 0, settings.size, settings.scheduling)
        return cls("", settings.profile, settings.engine, settings.size, sizes)

    @property
    def first_pool(self) -> Pool:
        return Pool(self.name, self.name)

    @property
    def longest(self) -> int:
        return min(self.profile.longest, self.engine.max_model_len or self.profile.longest)

    def adapter(self, name: str) -> LoraAdapter | None:
        """It has no files, and its name stands for its weights."""
        return LoraAdapter(name, self.name, "", name) if name in self.adapter_names else None

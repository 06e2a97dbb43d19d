"""What `serve` knows of one served model, whichever versions of it are running."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kvferry.engines.plan import DeviceAssignment
from kvferry.engines.upstream_names import UpstreamNames
from kvferry.launcher.models.planning import PlannedModel, plan_model
from kvferry.launcher.models.shares import MachineShare
from kvferry.launcher.runtime import Runtime
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.control import PoolStatus
from kvferry.protocol.errors import CallError
from kvferry.protocol.types import Pool
from kvferry.supervisor.rolling_update import RollingUpdate
from kvferry.supervisor.units import UnitState

_FAILURES_TOLERATED = 2
"""In a row, by a unit of a model that has served. Its requests wait through these."""


@dataclass(eq=False)
class Deployment:
    settings: ServeSettings
    """As given, with the engine chosen. A rollout changes their model."""
    upstreams: UpstreamNames
    share: MachineShare | None = None
    """None for the server's only model."""
    current: PlannedModel | None = None
    """The version that new units get, once one has been planned."""
    others: dict[Pool, PlannedModel] = field(default_factory=dict)
    """The versions that a rollout is starting, or that still have units."""
    reserved: list[DeviceAssignment] = field(default_factory=list)
    """GPUs that are kept for it until it has first been planned."""
    rollout: RollingUpdate | None = None
    has_served: bool = False
    failure: str | None = None
    lacks_gpus: bool = False
    """It is at zero, a request waits, and other models have its GPUs."""
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a version is planned and started."""

    @property
    def name(self) -> str:
        return self.settings.served_names[0]

    @property
    def is_on_demand(self) -> bool:
        return self.settings.size.min_instances == 0

    @property
    def planned(self) -> PlannedModel:
        if not self.current:
            raise CallError(503, f"{self.name} hasn't loaded yet.", "not_ready")
        return self.current

    @property
    def versions(self) -> dict[Pool, PlannedModel]:
        return self.others | ({self.current.pool: self.current} if self.current else {})

    @property
    def status(self) -> PoolStatus:
        """Gateways learn of another version from its instances, and so only once it has loaded."""
        if not self.current:
            return PoolStatus(Pool(self.name), failure=self.failure)
        return PoolStatus(self.current.pool, is_on_demand=self.is_on_demand, failure=self.failure)

    def plan(
        self, settings: ServeSettings, get_runtime: Callable[[], Runtime], is_serving: bool = False
    ) -> PlannedModel:
        """A version of it. This blocks."""
        engine = replace(settings.engine, upstream=self.upstreams.resolve())
        return plan_model(replace(settings, engine=engine), get_runtime, self.share, is_serving)

    def switch_to(self, version: PlannedModel) -> None:
        self.others = {pool: one for pool, one in self.versions.items() if pool != version.pool}
        self.current = version

    def follow(self, units: Sequence[UnitState]) -> None:
        """`units` are all of its own, including those that are being removed."""
        if not self.rollout:
            in_use = {unit.pool for unit in units}
            self.others = {pool: one for pool, one in self.others.items() if pool in in_use}
        # A version that a rollout is still trying may yet be taken away again.
        if any(u.is_ready and (self.has_served or u.pool == self.status.pool) for u in units):
            self.has_served, self.failure = True, None
        elif self.current and not self._keeps_requests_waiting:
            least = _FAILURES_TOLERATED if self.has_served else 0
            own = (u for u in units if u.pool == self.current.pool and not u.is_retired)
            errors = (unit.start_error for unit in own if unit.failures > least)
            # Until it has served, the cause outlives the units, which each new try replaces.
            self.failure = next(filter(None, errors), None if self.has_served else self.failure)

    @property
    def _keeps_requests_waiting(self) -> bool:
        """Through any outage, as --queue-timeout-s limits the wait. A lone model does."""
        return self.has_served and not (self.share or self.is_on_demand)

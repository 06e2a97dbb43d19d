"""From `serve`'s settings to a config for each role."""

from dataclasses import dataclass, replace

from kvferry.engines.plan import DeviceAssignment
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.response_store.settings import PRIVATE_FOLDER
from kvferry.instance.config import InstanceConfig
from kvferry.launcher.models.planning import PlannedModel
from kvferry.launcher.roles import ProcessSpec, RoleConfig
from kvferry.launcher.settings import ServeSettings
from kvferry.rpc.config import RpcConfig
from kvferry.scheduler.config import SchedulerConfig
from kvferry.supervisor.units import UnitState


@dataclass(frozen=True)
class ClusterConfig:
    """Only the supervisor has all of this."""

    settings: ServeSettings
    """The first model's, for the settings that all models have in common."""
    rpc: RpcConfig
    """The supervisor's own. A role's differs in its id and its folder."""
    instances: int
    """How many it starts with, for the records."""

    def specs(
        self, unit: UnitState, version: PlannedModel | None, assignments: list[DeviceAssignment]
    ) -> list[ProcessSpec]:
        """Only a unit of instances has a `version`."""
        settings = version.settings if version else self.settings
        is_debug = settings.logging.log_level == "debug"
        specs = []
        for rank, member in enumerate(unit.members):
            config: RoleConfig
            if version:
                config = self._instance(unit, version, rank, assignments[rank])
            else:
                config = (self.gateway if unit.role == "gateway" else self.scheduler)(member.id)
            specs.append(ProcessSpec(config, member.index, is_debug, settings.cluster))
        return specs

    def scheduler(self, id: str) -> SchedulerConfig:
        return SchedulerConfig(self._rpc(id), self.settings.policy.policy, self.settings.scheduling)

    def gateway(self, id: str) -> GatewayConfig:
        settings = self.settings
        return GatewayConfig(
            self._rpc(id),
            settings.server,
            settings.requests,
            settings.observing.observe,
            (settings.policy.policy, self.instances) if settings.logging.records else None,
            settings.responses,
            f"{self.rpc.folder}/{PRIVATE_FOLDER}",
        )

    def _instance(
        self, unit: UnitState, version: PlannedModel, rank: int, assignment: DeviceAssignment
    ) -> InstanceConfig:
        settings = version.settings
        return InstanceConfig(
            replace(self._rpc(unit.members[rank].id), fingerprint=version.pool.fingerprint),
            version.plan,
            assignment,
            unit.info,
            rank,
            settings.instance,
            settings.transfer,
            settings.store,
            settings.observing.observe,
            version.pool,
        )

    def _rpc(self, id: str) -> RpcConfig:
        return replace(self.rpc, id=id, folder=f"{self.rpc.folder}/{id}")

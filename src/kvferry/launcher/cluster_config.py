"""From `serve`'s settings to a config for each role."""

from dataclasses import dataclass, replace

from kvferry.engines.plan import DeviceAssignment, EngineKind, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.config import GatewayConfig, ModelConfig
from kvferry.gateway.response_store.settings import PRIVATE_FOLDER
from kvferry.instance.config import InstanceConfig
from kvferry.launcher.checks import check_plan
from kvferry.launcher.roles import ProcessSpec, RoleConfig
from kvferry.launcher.runtime import Runtime
from kvferry.launcher.settings import ServeSettings
from kvferry.models.adapter import find_adapter
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.rpc.config import RpcConfig
from kvferry.scheduler.config import SchedulerConfig
from kvferry.supervisor.units import UnitState


@dataclass(frozen=True)
class ClusterConfig:
    """Only the supervisor has all of this."""

    settings: ServeSettings
    plan: Plan
    pool: Pool
    rpc: RpcConfig
    """The supervisor's own. A role's differs in its id and its folder."""

    def specs(self, unit: UnitState, assignments: list[DeviceAssignment]) -> list[ProcessSpec]:
        is_debug = self.settings.logging.log_level == "debug"
        specs = []
        for rank, member in enumerate(unit.members):
            config: RoleConfig
            match unit.role:
                case "instance":
                    config = self._instance(unit, rank, assignments[rank])
                case "gateway":
                    config = self.gateway(member.id)
                case "scheduler":
                    config = self.scheduler(member.id)
            specs.append(ProcessSpec(config, member.index, is_debug))
        return specs

    def scheduler(self, id: str) -> SchedulerConfig:
        return SchedulerConfig(self._rpc(id), self.settings.policy.policy, self.settings.scheduling)

    def gateway(self, id: str) -> GatewayConfig:
        settings, plan = self.settings, self.plan
        return GatewayConfig(
            self._rpc(id),
            settings.server,
            settings.requests,
            settings.observing.observe,
            (settings.policy.policy, len(plan.assignments)) if settings.logging.records else None,
            settings.responses,
            f"{self.rpc.folder}/{PRIVATE_FOLDER}",
        )

    def model(self) -> ModelConfig:
        plan = replace(self.plan, settings=EngineSettings(), assignments=[], spare_assignments=[])
        return ModelConfig(self.settings.served_names, self.settings.model, plan)

    def find_adapter(self, name: str, path: str) -> LoraAdapter:
        """It reads the files, and so blocks."""
        model, engine = self.pool.model, self.plan.settings
        if self.plan.embedding_size:
            raise UsageError(f"{model} is an embedding model, and takes no adapters.")
        if engine.engine == "remote":
            raise UsageError(f"{model} is on --engine remote, which takes no adapters.")
        if not engine.takes_adapters:
            raise UsageError(f"{model} takes no adapters. Start it with --enable-lora.")
        max_rank = engine.max_lora_rank if engine.engine == "vllm" else None
        return find_adapter(name, path, self.plan.model, model, max_rank=max_rank)

    def _instance(self, unit: UnitState, rank: int, assignment: DeviceAssignment) -> InstanceConfig:
        settings = self.settings
        return InstanceConfig(
            replace(self._rpc(unit.members[rank].id), fingerprint=self.pool.fingerprint),
            self.plan,
            assignment,
            unit.info,
            rank,
            settings.instance,
            settings.transfer,
            settings.store,
            settings.observing.observe,
            self.pool,
        )

    def _rpc(self, id: str) -> RpcConfig:
        return replace(self.rpc, id=id, folder=f"{self.rpc.folder}/{id}")


def plan_engine(
    kind: EngineKind,
    settings: ServeSettings,
    model: Model,
    vocabulary: Vocabulary,
    runtime: Runtime,
) -> Plan:
    """Cores are divided among the most instances that there may be, and GPUs among the first."""
    size = settings.size

    def plan_for(instances: int | None) -> Plan:
        return kind.plan(model, settings.engine, instances, vocabulary, runtime.gpus)

    is_given = settings.cluster.instances or size.min_instances or size.max_instances
    plan = plan_for(settings.sizes(0).first if is_given else None)
    if not plan.assignments[0].gpus:
        count = len(plan.assignments)
        sizes = settings.sizes(size.unit_size if count % size.unit_size else count)
        if sizes.most != count:
            plan = plan_for(sizes.most).starting_with(sizes.first)
    check_plan(settings, plan, runtime.machines)
    return plan

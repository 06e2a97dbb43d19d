"""From a model's settings to a version that instances can load. All of it blocks."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from kvferry.engines.plan import DeviceAssignment, Plan, engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.config import ModelConfig
from kvferry.launcher.checks import check_plan
from kvferry.launcher.models.gpus import shared_by
from kvferry.launcher.models.shares import MachineShare, fewest_instances
from kvferry.launcher.preparation import checked_adapter, checked_lora_modules, load_tokenizer
from kvferry.launcher.runtime import Runtime
from kvferry.launcher.settings import ServeSettings
from kvferry.models.model import Model, Vocabulary, find_model
from kvferry.models.pooling import find_pooling
from kvferry.models.tokenizer import Tokenizer
from kvferry.processes import gc_frozen_after
from kvferry.protocol.types import LoraAdapter, Pool
from kvferry.scheduler.scaling import InstanceCounts

_IMPORTING = threading.Lock()
"""transformers imports its parts as they are used, and may fail if two threads do so at once."""


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """One version of a model."""

    settings: ServeSettings
    plan: Plan
    pool: Pool
    tokenizer: Tokenizer

    @property
    def sizes(self) -> InstanceCounts:
        return self.settings.sizes(len(self.plan.assignments))

    @property
    def source(self) -> str:
        model = self.plan.model
        return f"{model.name}@{Path(model.folder).name[:12]}" if model.on_hub else model.folder

    @property
    def uses_gpus(self) -> bool:
        return bool(self.plan.assignments[0].gpus)

    @property
    def assignments(self) -> list[DeviceAssignment]:
        """Everywhere that its instances could run."""
        return self.plan.assignments + self.plan.spare_assignments

    def for_gateway(self) -> ModelConfig:
        plan = replace(self.plan, settings=EngineSettings(), assignments=[], spare_assignments=[])
        return ModelConfig(self.settings.served_names, self.settings.model, plan)

    def find_adapter(self, name: str, path: str) -> LoraAdapter:
        return checked_adapter(self.plan, self.pool.model, name, path)

    def find_lora_modules(self) -> tuple[LoraAdapter, ...]:
        return checked_lora_modules(self.plan, self.settings.served_names)


def plan_model(
    settings: ServeSettings,
    get_runtime: Callable[[], Runtime],
    share: MachineShare | None,
    is_serving: bool,
) -> PlannedModel:
    """A model that has the machine to itself has no `share`."""
    given = settings.model
    model = find_model(given.model, given.revision, with_code=given.trust_remote_code)
    if find_pooling(model, settings.engine.runner):
        settings = settings.without_disaggregation()
    # Freezing would also keep the garbage of live requests for ever.
    with _IMPORTING, nullcontext() if is_serving else gc_frozen_after():
        tokenizer = load_tokenizer(model, given)
    if share and settings.engine.engine in ("torch", "vllm"):
        model.fetch_weights()  # Under the lock, it would hold up the other models.
    settings, runtime = replace(settings, model=tokenizer.settings), get_runtime()
    with _IMPORTING:
        plan = _plan_engine(settings, model, tokenizer.vocabulary, runtime, share)
    check_plan(settings, plan, runtime.machines)
    pool = Pool(settings.served_names[0], engine_kind(settings.engine).fingerprint(plan))
    return PlannedModel(settings, share.with_cores(plan) if share else plan, pool, tokenizer)


def _plan_engine(
    settings: ServeSettings,
    model: Model,
    vocabulary: Vocabulary,
    runtime: Runtime,
    share: MachineShare | None,
) -> Plan:
    """Cores are divided among the most instances that there may be, and GPUs among the first."""
    kind, size = engine_kind(settings.engine), settings.size

    def plan_for(instances: int | None) -> Plan:
        return kind.plan(model, settings.engine, instances, vocabulary, runtime.gpus)

    if share and share.gpus and (plan := plan_for(None)).assignments[0].gpus:
        plan = replace(plan, assignments=shared_by(plan.assignments, share.gpus.sharers))
        return plan.starting_with(settings.sizes(fewest_instances(settings)).first_started)
    is_given = settings.cluster.instances or size.min_instances is not None or size.max_instances
    plan = plan_for(settings.sizes(0).first_started if is_given else None)
    if not plan.assignments[0].gpus:
        count = len(plan.assignments)
        sizes = settings.sizes(size.unit_size if count % size.unit_size else count)
        if sizes.most != count:
            plan = plan_for(sizes.most).starting_with(sizes.first_started)
    return plan

"""What each of several models gets of the GPUs and the cores.

Only settings decide it, so that no model waits for another's download.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvferry.engines.cores import share_of_cores
from kvferry.engines.gpu_count import count_gpus
from kvferry.engines.plan import Plan
from kvferry.launcher.models.gpus import GpuDemand, GpuShare, divide_gpus
from kvferry.launcher.settings import ServeSettings
from kvferry.scheduler.scaling import InstanceCounts


@dataclass(frozen=True)
class MachineShare:
    instances: int
    """How many the model starts with."""
    gpus: GpuShare | None
    """None for a model that uses none."""
    processes: int
    """How many share the cores, of all models."""

    def with_cores(self, plan: Plan) -> Plan:
        """The engine has divided them among its own instances only."""
        if "OMP_NUM_THREADS" not in plan.assignments[0].environment:
            return plan
        limits = share_of_cores(self.processes)
        first, spare = (
            [replace(one, environment=one.environment | limits) for one in assignments]
            for assignments in (plan.assignments, plan.spare_assignments)
        )
        return replace(plan, assignments=first, spare_assignments=spare)


def divide_machine(
    models: Mapping[str, ServeSettings], cluster_gpus: int | None
) -> dict[str, MachineShare]:
    """Their engines have been chosen. `cluster_gpus` is None if the cluster is this machine."""
    loading = {n: one for n, one in models.items() if one.engine.engine in ("torch", "vllm")}
    demands = {n: _demand(one) for n, one in loading.items() if one.engine.device != "cpu"}
    gpus = count_gpus() if demands and cluster_gpus is None else cluster_gpus
    shares = divide_gpus(demands, gpus) if gpus else {}
    sizes = {name: _sizes(one, has_gpus=name in shares) for name, one in models.items()}
    processes = sum(sizes[n].most * one.engine.tensor_parallel_size for n, one in loading.items())
    return {name: MachineShare(sizes[name].first, shares.get(name), processes) for name in models}


def fewest_instances(settings: ServeSettings) -> int:
    """The default on GPUs that models share."""
    return settings.size.unit_size * (1 if settings.scheduling.disaggregate == "off" else 2)


def _sizes(settings: ServeSettings, *, has_gpus: bool) -> InstanceCounts:
    default = max(fewest_instances(settings), 1 if has_gpus else 2)
    return settings.without_disaggregation().sizes(len(settings.engine.upstream) or default)


def _demand(settings: ServeSettings) -> GpuDemand:
    engine, share = settings.engine, settings.cluster.gpus_per_instance
    return GpuDemand(
        _sizes(settings, has_gpus=True).first,
        settings.size.unit_size,
        engine.tensor_parallel_size,
        max(1, int(1 / share)) if share else None,
        engine.device if engine.device.startswith("cuda:") else None,
    )

"""What the scheduler tells a supervisor, for its autoscaler, its metrics and `status`."""

from dataclasses import replace

from kvferry.protocol.admin import InstanceUsage
from kvferry.protocol.control import Loads, ModelLoad
from kvferry.protocol.types import PdRole, Phase
from kvferry.scheduler.autoscaler import loads_of
from kvferry.scheduler.pools import PoolSchedulers
from kvferry.scheduler.view import InstanceView


def cluster_loads(scheduler: PoolSchedulers, now: float) -> Loads:
    pools = scheduler.pools
    models = dict.fromkeys([*(pool.model for pool in pools), *scheduler.submitted])
    return Loads(
        {model: model_load(scheduler, model, now) for model in models},
        {id: _usage(instance) for id, instance in scheduler.instances.items()},
        frozenset(id for one in pools.values() for id in one.ejector.slow_instances),
        scheduler.tenants.statuses(now),
        frozenset(pool for pool, one in pools.items() if one.state.queued),
    )


def model_load(scheduler: PoolSchedulers, model: str, now: float) -> ModelLoad:
    states = [one.state for pool, one in scheduler.pools.items() if pool.model == model]
    settings, pd_roles = scheduler.settings, dict[PdRole, float]()
    if any(state.has_mixed_units for state in states):
        settings = replace(settings, disaggregate="off")
    for state in states:
        for pd_role, load in loads_of(state, settings, now).items():
            pd_roles[pd_role] = pd_roles.get(pd_role, 0) + load
    return ModelLoad(sum(state.queued for state in states), pd_roles, scheduler.submitted[model])


def _usage(instance: InstanceView) -> InstanceUsage:
    load = instance.load
    return InstanceUsage(
        running=sum(resident.phase is Phase.RUNNING for resident in load.residents),
        waiting=instance.waiting,
        blocks_held=load.blocks_held,
        blocks_cached=load.blocks_cached,
        blocks_swapped=load.blocks_swapped,
    )

"""Which adapters are served, where each instance has flags of its own."""

from kvferry.engines.plan import Plan
from kvferry.models.adapter import find_adapter, parse_lora_modules
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import LoraAdapter
from kvferry.supervisor.adapters import check_adapter_name


def checked_adapter(plan: Plan, model: str, name: str, path: str) -> LoraAdapter:
    engine = plan.settings
    if plan.pooling:
        raise UsageError(f"{model} is an embedding model, and takes no adapters.")
    if not engine.takes_adapters:
        raise UsageError(f"{model} takes no adapters. Start it with --enable-lora.")
    max_rank = engine.max_lora_rank if engine.engine == "vllm" else None
    return find_adapter(name, path, plan.model, model, max_rank=max_rank)


def checked_lora_modules(plan: Plan, names: tuple[str, ...]) -> tuple[LoraAdapter, ...]:
    given = parse_lora_modules(plan.settings.lora_modules)
    for name in given:
        check_adapter_name(name)
        if name in names:
            raise UsageError(f"{name!r} is a model's name. Give the adapter another.")
    return tuple(checked_adapter(plan, names[0], name, path) for name, path in given.items())

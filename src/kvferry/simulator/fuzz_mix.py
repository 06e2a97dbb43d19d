"""The models, adapters, rollouts and tenants of one seed of the fuzzer."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from kvferry.gateway.state.attempts import Request
from kvferry.protocol.types import Pool, Tenant
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.simulator.world import SimulatedModel

_ADAPTERS = "sql", "math", "code"


class RandomMix:
    def __init__(self, seed: int, model: SimulatedModel) -> None:
        self._random = random = Random(f"mix {seed}")
        if random.random() < 0.25:
            engine = replace(model.engine, enable_lora=True, max_loras=random.choice((1, 2, 8)))
            model = replace(model, engine=engine, adapter_names=_ADAPTERS)
        self.models = [model]
        if random.random() < 0.25:
            least = random.choice((0, 1))
            sizes = InstanceCounts(unit=1, least=least, first=least, most=2)
            self.models.append(replace(model, name="other", sizes=sizes, adapter_names=()))
        self.tenants: list[Tenant] = []
        if random.random() < 0.35:
            self.tenants = [
                Tenant(
                    name,
                    weight=random.choice((1, 1, 3, 0.01)),
                    max_concurrent=random.choice((None, None, 1, 4)),
                    tokens_per_minute=random.choice((None, None, 300)),
                )
                for name in "abc"[: random.randint(1, 3)]
            ]

    def rollouts(self) -> list[tuple[Pool, float]]:
        """Each new version, and when it comes, as a share of the time in which requests do."""
        random = self._random
        return [
            (Pool(model.name, f"{model.name}2"), random.random())
            for model in self.models
            if model.sizes.least and random.random() < 0.25
        ]

    def label(self, request: Request, versions: Callable[[str], list[Pool]]) -> Request:
        random = self._random
        model = random.choice(self.models)
        # A gateway that has yet to read the tenants file sends requests without one.
        tenant = random.choice([*self.tenants * 3, None])
        return replace(
            request,
            pool=random.choice(versions(model.name)),
            adapter=model.adapter(random.choice(("", *_ADAPTERS))),
            tenant=tenant,
            cache_salt=tenant.name if tenant else None,
        )

    @staticmethod
    def has_limits(tenant: Tenant | None) -> bool:
        return bool(tenant and (tenant.max_concurrent or tenant.tokens_per_minute))

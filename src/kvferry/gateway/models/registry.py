"""From the `model` that a request names to a version of a model, and perhaps an adapter."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.request_host import Gateway
from kvferry.protocol.control import PoolStatus
from kvferry.protocol.types import LoraAdapter, Pool


@dataclass(eq=False)
class ModelVersion:
    status: PoolStatus
    """The last that a membership had."""
    names: tuple[str, ...]
    inputs: InputProcessor

    @property
    def pool(self) -> Pool:
        return self.status.pool

    @property
    def pool_tokens(self) -> int:
        """What its smallest instance holds. Until one has run, the model's own limit counts."""
        return self.status.longest or self.inputs.max_model_len


class ChosenModel(NamedTuple):
    version: ModelVersion
    adapter: LoraAdapter | None = None

    @property
    def name(self) -> str:
        """The name that replies have."""
        return self.adapter.name if self.adapter else self.version.pool.model


class ModelRegistry:
    """The threads that tokenize read it, so its dicts are replaced and never changed."""

    def __init__(self, gateway: Gateway) -> None:
        self.versions: dict[Pool, ModelVersion] = {}
        self.load_errors: dict[Pool, str] = {}
        """Why this gateway couldn't read a pool's tokenizer."""
        self._gateway = gateway

    def listed(self) -> dict[str, ChosenModel]:
        """Every name, in the cluster's order. Models whose instances have all gone are left out."""
        membership, versions = self._gateway.membership, self.versions
        present = [versions[s.pool] for s in membership.pools if s.pool in versions]
        names = {
            name: ChosenModel(one) for one in present or versions.values() for name in one.names
        }
        adapters = (one for one in membership.adapters if one.model in names)
        return names | {one.name: ChosenModel(names[one.model].version, one) for one in adapters}

    def resolve(
        self, name: str | None, *, is_embedding: bool | None = None, fingerprint: str | None = None
    ) -> ChosenModel:
        """Without a name, it is the first model of that kind. A `fingerprint` fixes the version."""
        adapter = next((a for a in self._gateway.membership.adapters if a.name == name), None)
        model = adapter.model if adapter else name or self._default(is_embedding)
        versions = [one for one in self.versions.values() if model in one.names]
        if fingerprint:
            versions = [one for one in versions if one.pool.fingerprint == fingerprint]
        if not versions:
            raise self._not_served(model)
        version = self._choose(versions)
        if is_embedding is not None and is_embedding != version.inputs.is_embedding:
            does = "generates text, and has no" if is_embedding else "serves only"
            raise ApiError(400, f"The model {model!r} {does} /v1/embeddings.", param="model")
        return ChosenModel(version, adapter)

    def is_superseded(self, version: ModelVersion) -> bool:
        """Whether new requests should go to another version of its model."""
        others = (one for one in self.versions.values() if one.pool.model == version.pool.model)
        rivals = [one for one in others if one is not version]
        return bool(rivals) and not self._capacity(version) and any(map(self._capacity, rivals))

    def _default(self, is_embedding: bool | None) -> str:
        listed = self.listed()
        fitting = (
            n for n, one in listed.items() if one.version.inputs.is_embedding == is_embedding
        )
        return next(fitting, None) or next(iter(listed), "")

    def _choose(self, versions: list[ModelVersion]) -> ModelVersion:
        """During a rollout, each version takes new requests by its capacity."""
        if len(versions) == 1:
            return versions[0]
        if any(capacities := list(map(self._capacity, versions))):
            return random.choices(versions, capacities)[0]
        return max(reversed(versions), key=lambda one: bool(one.status.instances))

    def _capacity(self, version: ModelVersion) -> int:
        leaving = self._gateway.membership.leaving
        linked = dict(self._gateway.manager.pools.get(version.pool, {}))
        staying = (info.capacity for id, info in linked.items() if id not in leaving)
        return sum(capacity.blocks * capacity.block_size for capacity in staying)

    def _not_served(self, name: str) -> ApiError:
        for pool in (status.pool for status in self._gateway.membership.pools):
            if pool.model == name or not self.versions:
                why = self.load_errors.get(pool, "The model is still loading.")
                return ApiError(503, why, code="not_ready")
        served = ", ".join(map(repr, self.listed()))
        message = f"The model {name!r} isn't served here. This server has {served}."
        return ApiError(404, message, param="model", code="model_not_found")

"""Keeps a gateway's models in step with the membership, by loading each new pool's tokenizer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvferry.gateway.config import ModelConfig
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.models.registry import ModelRegistry, ModelVersion
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.errors import CallError, CommandError, UsageError
from kvferry.protocol.types import Pool

log = logging.getLogger(__name__)

LoadModel = Callable[[Pool], Awaitable[tuple[ModelConfig, Tokenizer]]]
"""Raises `CallError` if the cluster can't describe the pool just now."""

_RETRY_S = 0.25
_RETRY_AFTER_ERROR_S = 30.0


class ModelLoader:
    def __init__(
        self,
        registry: ModelRegistry,
        load: LoadModel,
        token_cache_bytes: int,
        on_tried: Callable[[], None],
    ) -> None:
        self.has_tried_all = asyncio.Event()
        """Set once each pool of a membership has been loaded, or has failed to."""
        self._registry = registry
        self._load = load
        self._token_cache_bytes = token_cache_bytes
        self._on_tried = on_tried
        self._wanted: dict[Pool, PoolStatus] = {}
        self._loading: dict[Pool, asyncio.Task[None]] = {}

    def follow(self, membership: Membership) -> None:
        """A model's last version outlives its instances, so that requests wait for new ones."""
        registry = self._registry
        self._wanted = wanted = {status.pool: status for status in membership.pools}
        for pool in self._loading.keys() - wanted.keys():
            self._loading.pop(pool).cancel()
        for pool in wanted.keys() - registry.versions.keys() - self._loading.keys():
            self._loading[pool] = asyncio.create_task(self._keep_trying(pool))
        served = {pool.model for pool in wanted.keys() & registry.versions.keys()}
        registry.load_errors = {p: why for p, why in registry.load_errors.items() if p in wanted}
        registry.versions = {
            pool: version
            for pool, version in registry.versions.items()
            if pool in wanted or pool.model not in served
        }
        for pool, version in registry.versions.items():
            version.status = wanted.get(pool) or PoolStatus(pool, longest=version.status.longest)
        if wanted and wanted.keys() <= registry.versions.keys() | registry.load_errors.keys():
            self.has_tried_all.set()

    def close(self) -> None:
        self.follow(Membership())

    async def _keep_trying(self, pool: Pool) -> None:
        registry = self._registry
        while pool not in registry.versions:
            try:
                config, tokenizer = await self._load(pool)
                inputs = await asyncio.to_thread(
                    InputProcessor, config.plan, tokenizer, config.settings, self._token_cache_bytes
                )
                version = ModelVersion(self._wanted[pool], config.names, inputs)
                registry.versions = registry.versions | {pool: version}
            except CallError:
                await asyncio.sleep(_RETRY_S)
            except Exception as error:
                is_explained = isinstance(error, UsageError | CommandError)
                why = f"The tokenizer of {pool.model} can't be loaded. {error}"
                log.error("%s", why, exc_info=not is_explained)
                registry.load_errors = registry.load_errors | {pool: why}
                self._on_tried()
                await asyncio.sleep(_RETRY_AFTER_ERROR_S)
        del self._loading[pool]
        self._on_tried()

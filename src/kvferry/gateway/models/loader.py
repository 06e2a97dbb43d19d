"""Keeps a gateway's models in step with the membership, by loading each pool's tokenizer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from kvferry.gateway.models.registry import ModelRegistry, ModelVersion
from kvferry.protocol.control import DescribeModel, Membership, PoolStatus
from kvferry.protocol.errors import CallError, CommandError, UsageError
from kvferry.protocol.types import Pool
from kvferry.rpc.control_channel import ControlChannel

log = logging.getLogger(__name__)

LoadVersion = Callable[[Pool, Any], Awaitable[ModelVersion]]
"""It takes the reply to `DescribeModel`, and raises `CallError` if it must be tried again."""

_RETRY_S = 0.25
_RETRY_AFTER_ERROR_S = 30.0
_UNREACHABLE_S = 10.0
"""In a partition, a standby may list a pool of which the leader has no instance to ask."""


class ModelLoader:
    def __init__(
        self,
        registry: ModelRegistry,
        channel: ControlChannel,
        load: LoadVersion,
        on_tried: Callable[[], None],
    ) -> None:
        self.has_tried_all = asyncio.Event()
        """Set once each pool of a membership has loaded, has failed to, or is out of reach."""
        self._registry = registry
        self._channel = channel
        self._load = load
        self._on_tried = on_tried
        self._wanted: dict[Pool, PoolStatus] = {}
        self._tasks: dict[Pool, asyncio.Task[None]] = {}
        self._changed: dict[Pool, asyncio.Event] = {}
        self._unreachable: set[Pool] = set()

    def follow(self, membership: Membership) -> None:
        """Running requests hold on to their version, and the last of them frees it."""
        registry, before = self._registry, self._wanted
        # A pool has no fingerprint while `serve` is still fetching its model.
        self._wanted = wanted = {s.pool: s for s in membership.pools if s.pool.fingerprint}
        for pool in before.keys() - wanted.keys():
            self._tasks.pop(pool).cancel()
            del self._changed[pool]
            self._unreachable.discard(pool)
        for pool, status in wanted.items():
            if pool not in before:
                self._changed[pool] = asyncio.Event()
                self._tasks[pool] = asyncio.create_task(self._keep_loaded(pool))
            elif status.instances and status.instances != before[pool].instances:
                self._changed[pool].set()
        registry.load_errors = {p: why for p, why in registry.load_errors.items() if p in wanted}
        registry.versions = {p: one for p, one in registry.versions.items() if p in wanted}
        for pool, version in registry.versions.items():
            version.status = wanted[pool]
        tried = registry.versions.keys() | registry.load_errors.keys()
        if tried and wanted.keys() <= tried | self._unreachable:
            self.has_tried_all.set()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _keep_loaded(self, pool: Pool) -> None:
        """New instances of the same weights may bring other names, limits or templates."""
        registry, changed, loaded = self._registry, self._changed[pool], None
        deadline = time.monotonic() + _UNREACHABLE_S
        while True:
            changed.clear()
            retry_s = None
            try:
                if (description := await self._channel.call_leader(DescribeModel(pool))) != loaded:
                    version, loaded = await self._load(pool, description), description
                    version.status = self._wanted[pool]  # A thread may choose it at once.
                    registry.versions = registry.versions | {pool: version}
                    errors = registry.load_errors
                    registry.load_errors = {p: why for p, why in errors.items() if p != pool}
                    self._on_tried()
            except CallError:
                retry_s = _RETRY_S
                if time.monotonic() >= deadline and pool not in self._unreachable:
                    self._unreachable.add(pool)
                    self._on_tried()
            except Exception as error:
                why = f"The tokenizer of {pool.model} can't be loaded. {error}"
                log.error("%s", why, exc_info=not isinstance(error, UsageError | CommandError))
                registry.load_errors = registry.load_errors | {pool: why}
                self._on_tried()
                retry_s = _RETRY_AFTER_ERROR_S
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_s):
                    await changed.wait()

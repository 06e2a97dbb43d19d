"""Loads LoRA adapters into a vLLM as its jobs need them, and unloads those that none uses."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvferry.engines.http import Http
from kvferry.engines.settings import EngineSettings
from kvferry.engines.vllm.command import MODEL_NAME
from kvferry.models.adapter import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from kvferry.protocol.errors import EngineError, RefusalError, UsageError
from kvferry.protocol.types import LoraAdapter

log = logging.getLogger(__name__)

_LINGER_S = 5.0
"""vLLM may still schedule a request that was just cancelled, and would die without its files."""
_BLANK = LoraAdapter("of the base model", "", "", "blank")


@dataclass
class _LoadedAdapter:
    loading: asyncio.Task[str]
    """It returns why it failed, if it did."""
    users: int = 0
    used_at: float = 0.0


class Adapters:
    """An adapter's name in vLLM is its digest, which so goes into vLLM's own block hashes.

    vLLM reads an adapter's files again, in a step, whenever it has evicted it. So it gets a
    private copy of the bytes that were digested.

    On a CPU, its kernels give a token without an adapter the one in their last slot. So there the
    base model runs with an adapter too, a blank one.
    """

    def __init__(self, http: Http, folder: Path, settings: EngineSettings, *, on_gpu: bool) -> None:
        self._http = http
        self._folder = folder
        self._settings = settings
        self._base = _BLANK if settings.takes_adapters and not on_gpu else None
        self._adapters: dict[str, _LoadedAdapter] = {}
        self._changing = asyncio.Lock()
        """An adapter isn't loaded again while it is being unloaded."""
        self._fetches = 0

    @property
    def loaded(self) -> frozenset[str]:
        done = (digest for digest, one in self._adapters.items() if one.loading.done())
        return frozenset(done) - {_BLANK.digest}

    @property
    def is_fetching(self) -> bool:
        return self._fetches > 0

    @asynccontextmanager
    async def using(self, adapter: LoraAdapter | None) -> AsyncIterator[str]:
        """Yields the model that a request must name. Raises `RefusalError` for a bad adapter."""
        if not (adapter := adapter or self._base):
            yield MODEL_NAME
            return
        if not (one := self._adapters.get(adapter.digest)):
            one = _LoadedAdapter(asyncio.create_task(self._load(adapter)))
            self._adapters[adapter.digest] = one
        one.users += 1
        try:
            if why := await asyncio.shield(one.loading):  # Other jobs may be waiting for it.
                raise RefusalError(f"The adapter {adapter.name} can't be loaded: {why}")
            yield adapter.digest
        finally:
            one.users -= 1
            one.used_at = time.monotonic()

    async def _load(self, adapter: LoraAdapter) -> str:
        folder = self._folder / adapter.digest
        try:
            config, weights = _blank_files() if adapter is _BLANK else await self._fetch(adapter)
            async with self._changing:
                await self._unload_unused()
                await asyncio.to_thread(_write, folder, config, weights)
                body = {"lora_name": adapter.digest, "lora_path": str(folder)}
                await self._http.text("/v1/load_lora_adapter", body)
        except (EngineError, OSError, UsageError) as error:
            del self._adapters[adapter.digest]  # The next job tries again.
            shutil.rmtree(folder, ignore_errors=True)
            log.warning("The adapter %r can't be loaded: %s", adapter.name, error)
            return str(error)
        return ""

    async def _fetch(self, adapter: LoraAdapter) -> tuple[str, memoryview]:
        if not self._settings.takes_adapters:
            raise UsageError("Its instance was started without --enable-lora.")
        self._fetches += 1
        try:
            files = await asyncio.to_thread(read_adapter, adapter)
        finally:
            self._fetches -= 1
        # With several ranks, vLLM doesn't survive its own refusal.
        if files.rank > self._settings.max_lora_rank:
            raise UsageError(f"It has rank {files.rank}. Raise --max-lora-rank.")
        return files.config, files.weights

    async def _unload_unused(self) -> None:
        while len(self._adapters.keys() - {_BLANK.digest}) > self._settings.max_loras:
            unused = {d: one.used_at for d, one in self._adapters.items() if not one.users}
            digest = min(self.loaded & unused.keys(), key=unused.__getitem__, default=None)
            if not digest or time.monotonic() - unused[digest] < _LINGER_S:
                return
            del self._adapters[digest]
            with suppress(EngineError):  # The next probe tells whether vLLM is gone.
                await self._http.text("/v1/unload_lora_adapter", {"lora_name": digest})
            await asyncio.to_thread(shutil.rmtree, self._folder / digest, ignore_errors=True)


def _write(folder: Path, config: str, weights: memoryview) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(config)
    (folder / WEIGHTS_FILE).write_bytes(weights)


def _blank_files() -> tuple[str, memoryview]:
    """vLLM wants at least one layer, and doesn't look for one that has `base_layer` in its name."""
    import numpy as np  # slow to import
    from safetensors.numpy import save

    zero = np.zeros((1, 1), np.float32)
    tensors = {f"base_model.model.none.base_layer.lora_{part}.weight": zero for part in "AB"}
    return json.dumps({"r": 1, "lora_alpha": 1, "target_modules": []}), memoryview(save(tensors))

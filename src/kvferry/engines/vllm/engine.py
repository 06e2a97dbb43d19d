"""One unmodified vLLM: requests go through its HTTP API, and blocks through our connector."""

import asyncio
import logging
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path

from msgspec.structs import replace

from kvferry.engines.http import Http, as_object, metric_samples
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.remote.dialects import Vllm
from kvferry.engines.stream_engine import (
    DIRECT_BACKEND,
    BlockSource,
    Computed,
    EngineStats,
    Job,
    JobStarted,
    OnJobEvent,
    Prefix,
    Preloaded,
    Produced,
)
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.adapters import Adapters
from kvferry.engines.vllm.cache.direct import DirectBackend
from kvferry.engines.vllm.command import DataParallel, make_command
from kvferry.engines.vllm.devices import starting_in_turn
from kvferry.engines.vllm.jobs import ONE_TOKEN, Jobs
from kvferry.engines.vllm.loader import Loader
from kvferry.engines.vllm.process import VllmProcess
from kvferry.engines.vllm.self_test import SelfTest
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.kv.transfer.registry import backend_names
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError
from kvferry.protocol.types import EVERY_ABILITY, Ability, Capacity

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 16 << 20
_SELF_TEST_S = 300.0
"""It may have to compile kernels."""
_FIRST_JOB = Job(b"first step", [0], 1, ONE_TOKEN)
"""A first step may compile kernels. No request should wait for that."""
# vLLM's own defaults on most GPUs, for when no connector tells us.
_BLOCK_SIZE, _MAX_SEQUENCES, _MAX_STEP_TOKENS, _POOL_TOKENS = 16, 256, 2048, 1 << 20


class VllmEngine:
    def __init__(
        self, plan: Plan, assignment: DeviceAssignment, ranks: DataParallel | None = None
    ) -> None:
        self._ranks = ranks
        self._plan = plan
        self._assignment = assignment
        self._loader: Loader | None = None
        """Only if KV has been proved to move."""
        self._tags: dict[Job, int] = {}
        self._cleanup = AsyncExitStack()

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def open(self, folder: str) -> Capacity:
        home = Path(folder)
        self._http = Http("vLLM", "http://localhost", None, str(home / "http"))
        self._cleanup.push_async_callback(self._http.close)
        async with starting_in_turn(self._assignment):
            try:
                return await self._open_with_connector(home)
            except EngineError as error:
                reason = f"vLLM doesn't work with kvferry's connector ({str(error).strip()})"
            # If the connector wasn't at fault, this fails too, and gives the error.
            await self._process.stop()
            (home / "http").unlink(missing_ok=True)
            return await self._open_without_connector(home, reason)

    async def direct_transfer(self, context: TransferContext) -> KVTransfer | None:
        # NIXL opens ports that take no secret, so it runs only where the operator has chosen it.
        if not self._loader or "kvtransfer" not in backend_names(context.settings):
            return None
        backend = DirectBackend(context, self._jobs.connectors)
        transfer = KVTransfer(context, {DIRECT_BACKEND: backend})
        try:
            async with asyncio.timeout(_SELF_TEST_S):
                await backend.start()
                why = await self._self_test.why_direct_failed(transfer)
        except OSError as error:
            why = f"NIXL doesn't start in vLLM's workers ({error})"
        if why:
            log.warning("Its KV moves through host memory, as %s.", why)
        return None if why else transfer

    async def probe(self) -> EngineStats:
        async with self._process.probing(self._http):
            stats = await self._jobs.connectors.stats() if self._jobs.hello else await self._stats()
        adapters = self._adapters
        return replace(stats, adapters=adapters.loaded, is_fetching=adapters.is_fetching)

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
        def listen(event: wire.ConnectorEvent) -> None:
            if isinstance(event, wire.Scheduled):
                on_event(JobStarted(event.reused_tokens))
            elif isinstance(event, wire.Listed):
                on_event(Computed(event.tokens))

        with self._jobs.listening(listen) as tag:
            self._tags[job] = tag
            try:
                async with self._loader.staging_tail(job, tag) if self._loader else nullcontext():
                    await self._jobs.run(
                        job, tag, lambda e: on_event(Produced(e.tokens or [], e.finish, e.logprobs))
                    )
            finally:
                del self._tags[job]

    def seal_tail(self, job: Job, tokens: int) -> None:
        if self._loader and self._loader.loads_tails and job in self._tags:
            self._jobs.connectors.list_tail(self._tags[job], tokens)

    async def pin_blocks(self, hashes: list[BlockHash]) -> list[memoryview]:
        with suppress(EngineError):  # The next probe deals with that.
            return await self._jobs.connectors.read(hashes) if self._loader else []
        return []

    def runs_to_store(self, hashes: list[BlockHash]) -> list[list[BlockHash]]:
        return self._loader.layout.runs_to_store(hashes) if self._loader else []

    async def preload(self, prefix: Prefix, source: BlockSource) -> Preloaded:
        if not self._loader:
            return Preloaded(0, 0)
        # First, so that a moving request doesn't pause for it, and a fetched tail doesn't expire.
        async with self._adapters.using(prefix.adapter):
            return await self._loader.preload(prefix, source)

    async def _stats(self) -> EngineStats:
        usage = metric_samples(await self._http.optional("/metrics"), *Vllm.usage_metrics)
        return EngineStats(max((sample.value for sample in usage), default=0.0))

    async def _start(self, home: Path, *, with_connector: bool) -> None:
        command = make_command(
            self._plan, self._assignment, home, self._ranks, with_connector=with_connector
        )
        self._has_our_sampler = command.has_our_sampler
        self._adapters = Adapters(
            self._http, home / "adapters", self._plan.settings, on_gpu=bool(self._assignment.gpus)
        )
        self._jobs = Jobs(self._http, self._adapters, has_our_sampler=command.has_our_sampler)
        if with_connector:
            self._server = await asyncio.start_unix_server(
                self._jobs.connectors.accept, command.socket, limit=_READ_AHEAD_BYTES
            )
        self._process = VllmProcess(command)
        self._cleanup.push_async_callback(self._process.stop)
        await self._process.wait_until_serving(self._http)

    async def _open_with_connector(self, home: Path) -> Capacity:
        await self._start(home, with_connector=True)
        connectors = self._jobs.connectors
        self._jobs.hello = hello = connectors.settle()
        self._loader = loader = Loader(self._jobs, hello)
        capacity = Capacity(
            hello.blocks,
            loader.layout.block_size,
            connectors.page_bytes,
            hello.max_sequences,
            hello.max_step_tokens,
            hello.max_length,
            self._abilities(samples_by_position=hello.samples_by_position),
            layout=connectors.layout,
            hides_groups=bool(loader.layout.bounded),
        )
        reason = hello.why_not_movable
        if not reason and not connectors.can_copy:
            reason = "kvferry doesn't know how vLLM lays out this model's KV"
        try:
            async with asyncio.timeout(_SELF_TEST_S):
                await self.generate(_FIRST_JOB, lambda _: None)
                self._self_test = SelfTest(self.generate, loader, connectors, capacity.longest)
                reason = reason or await self._self_test.why_failed()
                await self.probe()
        except TimeoutError:
            raise EngineError(f"The self-test didn't end in {_SELF_TEST_S:g} s.") from None
        except EngineError as error:
            raise EngineError(self._process.last_error or str(error)) from None
        return self._recomputing(capacity, reason) if reason else capacity

    async def _open_without_connector(self, home: Path, reason: str) -> Capacity:
        self._loader, settings = None, self._plan.settings
        await self._start(home, with_connector=False)
        await self.generate(_FIRST_JOB, lambda _: None)
        cards = as_object(await self._http.text("/v1/models")).get("data") or [{}]
        limits = await Vllm.limits(self._http, cards[0])
        infos = metric_samples(await self._http.optional("/metrics"), "vllm:cache_config_info")
        sizes = (size for info in infos if (size := info.labels.get("block_size", "")).isdecimal())
        block_size = int(next(sizes, _BLOCK_SIZE))
        capacity = Capacity(
            (limits.pool_tokens or _POOL_TOKENS) // block_size - 1,  # vLLM keeps one for itself.
            block_size,
            0,
            settings.max_num_seqs or _MAX_SEQUENCES,
            settings.max_num_batched_tokens or _MAX_STEP_TOKENS,
            limits.length,
            self._abilities(samples_by_position=False) - {"resumes"},
        )
        return self._recomputing(capacity, reason)

    def _recomputing(self, capacity: Capacity, reason: str) -> Capacity:
        self._loader = None
        abilities = capacity.abilities - {"kv"}
        capacity = replace(capacity, block_bytes=0, abilities=abilities, hides_groups=False)
        return replace(capacity, recompute_reason=reason)

    def _abilities(self, *, samples_by_position: bool) -> frozenset[Ability]:
        if samples_by_position or self._has_our_sampler:
            return EVERY_ABILITY
        log.warning("With this vLLM and its flags, a move may change a sampled answer.")
        return EVERY_ABILITY - {"same_draws"}

"""The KV connector that vLLM loads: once in its scheduler, and once in each worker."""

import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from kvferry.engines.stream_engine import EngineStats
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.cache.block_index import BlockIndex, Location
from kvferry.engines.vllm.cache.nixl_pairs import NixlPairs
from kvferry.engines.vllm.cache.pages import Page, PageGroup, PageLayout
from kvferry.engines.vllm.cache.request_pages import RequestPages
from kvferry.engines.vllm.cache.shards import BlockShards
from kvferry.kv.transfer.nixl_agent import configure
from kvferry.protocol.block_hashes import HashChain
from kvferry.rpc.framing import msgpack_frame, receive_frames

log = logging.getLogger(__name__)

_LONG = 1 << 40
_ENDED_KEPT = 64
"""vLLM may hear that a request has stopped before the connector is asked for its tail."""


@dataclass
class StepOrders(KVConnectorMetadata):
    """What workers do with staged pages, by tag. Other orders come straight from the instance."""

    place: dict[int, list[Location | None]] = field(default_factory=dict)
    drop: list[int] = field(default_factory=list)


@dataclass
class _Tracked:
    request: Any
    info: wire.RequestInfo
    hashes: HashChain
    pages: RequestPages | None = None
    """Since it was last admitted, once it is in a step."""
    was_admitted: bool = False


class _InstanceSocket:
    """A connector's connection to its instance. A thread answers the instance's calls."""

    def __init__(
        self, path: str, hello: wire.Frame, answer: Callable[[wire.Frame], wire.Frame | None]
    ) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._sending = threading.Lock()
        self.send(hello)
        threading.Thread(target=self._serve, args=(answer,), name="kvferry", daemon=True).start()

    def send(self, frame: wire.Frame) -> None:
        with self._sending:
            self._socket.sendall(msgpack_frame(frame))

    def _serve(self, answer: Callable[[wire.Frame], wire.Frame | None]) -> None:
        try:
            for payload in receive_frames(self._socket):
                if reply := answer(wire.decode(payload)):
                    self.send(reply)
        except ConnectionError:
            pass
        except Exception:
            log.exception("kvferry's connector failed")
        os._exit(1)  # Without its instance, nobody can reach this vLLM or would ever stop it.


class Connector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._path = self._kv_transfer_config.kv_connector_extra_config["socket"]
        self._tracked: dict[str, _Tracked] = {}
        self._ended = deque[_Tracked](maxlen=_ENDED_KEPT)
        self._steps = 0
        self._tails: dict[int, wire.StageTail] = {}
        self._unstaged = SimpleQueue[int]()
        self._orders = StepOrders()
        self._staged_rows: dict[int, Any] = {}
        self._loaded = SimpleQueue[wire.Loaded]()
        self._missing: set[int] = set()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        config, blocks = self._vllm_config, self._kv_cache_config.num_blocks - 1
        managers = kv_cache_manager.coordinator.single_type_managers
        self._layout = layout = PageLayout(tuple(map(_page_group, managers)))
        self._index = BlockIndex(kv_cache_manager.block_pool)
        self._why_not_movable = _why_not_movable(config, self._kv_cache_config, managers)
        if self._why_not_movable or len(managers) > 1 or layout.bounded:
            # A token doesn't take one slot of one block, so go by how many vLLM says will fit.
            blocks = get_kv_cache_capacity(config, self._kv_cache_config)[0] // layout.block_size
        hello = wire.SchedulerHello(
            blocks,
            layout.groups,
            config.scheduler_config.max_num_seqs,
            config.scheduler_config.max_num_batched_tokens,
            config.model_config.max_model_len,
            is_v2 := getattr(config, "use_v2_model_runner", True),
            is_v2 and not config.speculative_config,
            not (config.speculative_config or any(group.is_recurrent for group in layout.groups)),
            self._why_not_movable,
        )
        self._instance = _InstanceSocket(self._path, hello, self._answer_in_scheduler)

    def _answer_in_scheduler(self, call: wire.Frame) -> wire.Frame | None:
        match call:
            case wire.Locate(hashes):
                return wire.Located(self._index.locate(hashes))
            case wire.Measure():
                return wire.Measured(EngineStats(self._kv_cache_manager.usage, steps=self._steps))
            case wire.StageTail(tag):
                self._tails[tag] = call
                return wire.Staged()
            case wire.Unstage(tag):
                self._unstaged.put(tag)
            case wire.ListTail(tag, tokens):
                for tracked in [*self._tracked.copy().values(), *self._ended.copy()]:
                    if tracked.info.tag == tag and (pages := tracked.pages):
                        pages.list_tail(tokens)
        return None

    def on_new_request(self, request: Any) -> None:
        if request.kv_transfer_params:
            info = msgspec.convert(request.kv_transfer_params, wire.RequestInfo)
            if info.output:
                request.append_output_token_ids(info.output)
                request.take_prefill_stats()  # They would count those tokens as prompt.
            hashes = HashChain(info.root, request.all_token_ids, self._layout.block_size)
            self._tracked[request.request_id] = _Tracked(request, info, hashes)

    def may_load_async(self, request: Any) -> bool:
        """Such a request starts its load even while the batch is full."""
        tracked = self._tracked.get(request.request_id)
        return bool(tracked and tracked.info.preloads and not tracked.was_admitted)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tracked = self._tracked.get(request.request_id)
        if not tracked or tracked.was_admitted:
            return 0, False
        if tracked.info.preloads:
            missing = self._in_full_blocks(request) - num_computed_tokens
            return missing, missing > 0
        tail = self._tails.get(tracked.info.tag)
        if tail and tail.start <= num_computed_tokens < tail.end:
            return tail.end - num_computed_tokens, False
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not (tracked := self._tracked.get(request.request_id)):
            return
        if request.use_structured_output and not tracked.was_admitted:
            earlier = request.all_token_ids[tracked.info.prompt_tokens :]
            request.structured_output_request.grammar.accept_tokens(request.request_id, earlier)
        if tracked.pages:
            tracked.pages.unpin()
        tracked.was_admitted, tracked.pages = True, None
        if not num_external_tokens:
            return
        tag, tail = tracked.info.tag, self._tails.get(tracked.info.tag)
        end = tail.end if tail else self._in_full_blocks(request)
        start, ids = end - num_external_tokens, blocks.get_block_ids()
        lacking: dict[Page, Location] = {
            page: (page.group, ids[page.group][page.position])
            for page in self._layout.pages(start, end)
        }
        if tail:
            self._orders.place[tag] = list(map(lacking.get, self._layout.pages(tail.start, end)))
        else:
            self._instance.send(
                wire.Offer(tag, request.request_id, start, end, [*lacking.values()])
            )

    def build_connector_meta(self, scheduler_output: Any) -> StepOrders:
        self._steps += bool(scheduler_output.num_scheduled_tokens)
        for id in scheduler_output.preempted_req_ids or ():
            if (tracked := self._tracked.get(id)) and tracked.pages:
                tracked.pages.unpin()
        for id, tokens in scheduler_output.num_scheduled_tokens.items():
            if tracked := self._tracked.get(id):
                self._on_scheduled(tracked, tokens)
        orders, self._orders = self._orders, StepOrders()
        # Only through a step can the workers be told in order, and never drop what they need.
        orders.drop = [self._unstaged.get() for _ in range(self._unstaged.qsize())]
        for tag in orders.drop:
            self._tails.pop(tag, None)
        return orders

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """Its full blocks stay in the prefix cache, as the last to be evicted."""
        if tracked := self._tracked.get(request.request_id):
            self._list_blocks(tracked)
            if tracked.pages:
                tracked.pages.unpin()
            self._ended.append(tracked)
            del self._tracked[request.request_id]
        return False, None

    def _on_scheduled(self, tracked: _Tracked, tokens: int) -> None:
        request = tracked.request
        if not tracked.pages:
            tracked.pages = RequestPages(
                request, tracked.hashes, self._layout, self._index, self._kv_cache_manager
            )
            self._instance.send(wire.Scheduled(tracked.info.tag, request.num_computed_tokens))
        if not self._why_not_movable:
            is_exact = not self._vllm_config.speculative_config
            tracked.pages.watch(request.num_computed_tokens + tokens, is_exact=is_exact)
            self._list_blocks(tracked)

    def _in_full_blocks(self, request: Any) -> int:
        size = self._layout.block_size
        return int(request.num_tokens - 1) // size * size

    def _list_blocks(self, tracked: _Tracked) -> None:
        request, pages = tracked.request, tracked.pages
        if self._why_not_movable or not pages or not pages.list_full_blocks():
            return
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        if computed < request.num_prompt_tokens and not tracked.info.preloads:
            self._instance.send(wire.Listed(tracked.info.tag, pages.listed_tokens))

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        _unname_ranks_memory()
        self._caches = kv_caches
        if not hasattr(KVConnectorBase_V1, "on_kv_cache_ready"):  # before vLLM 0.35
            self.on_kv_cache_ready()

    def on_kv_cache_ready(self) -> None:
        """Only now has an extensible cache its final size."""
        config, shard_bytes, layout = self._kv_cache_config, 0, ""
        groups = [
            [self._caches[name] for name in group.layer_names if name in self._caches]
            for group in config.kv_cache_groups
        ]
        if BlockShards.can_copy(groups, config.num_blocks):
            self._shards = BlockShards(groups, config.num_blocks)
            shard_bytes, layout = self._shards.shard_bytes, self._shards.layout
        rank = get_tensor_model_parallel_rank()
        hello = wire.WorkerHello(rank, shard_bytes, layout, config.kv_tp_replicas)
        self._instance = _InstanceSocket(self._path, hello, self._answer_in_worker)

    def _answer_in_worker(self, call: wire.Frame) -> wire.Frame | None:
        match call:
            case wire.Read(locations):
                return wire.ReadResult(self._shards.read(locations))
            case wire.Write(locations, data):
                self._shards.write(locations, data)
            case wire.Loaded():
                self._loaded.put(call)
            case wire.StageTail(tag):
                self._staged_rows[tag] = self._shards.stage(call.data)
                return wire.Staged()
            case wire.StartNixl() | wire.OpenPair() | wire.Push() | wire.Scatter():
                try:
                    return self._use_nixl(call)
                except (ImportError, OSError, RuntimeError) as error:
                    return wire.NixlResult(error=str(error) or repr(error))
            case wire.ClosePair(pair):
                self._pairs.close(pair)
        return None

    def _use_nixl(self, call: wire.NixlCall) -> wire.NixlResult:
        match call:
            case wire.StartNixl(host, protocol, batch_pages, timeout_s):
                configure(host, protocol, on_gpu=self._shards.is_cuda)
                self._pairs = NixlPairs(self._shards, batch_pages, timeout_s)
            case wire.OpenPair(pair, reader):
                return wire.NixlResult(self._pairs.open(pair, reader))
            case wire.Push(pair, locations, deadline):
                self._pairs.push(pair, locations, deadline)
            case wire.Scatter(pair, locations):
                self._pairs.scatter(pair, locations)
        return wire.NixlResult()

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        orders = self._get_connector_metadata()
        for tag, locations in orders.place.items():
            self._shards.place(locations, self._staged_rows.pop(tag))
        for tag in orders.drop:
            self._staged_rows.pop(tag, None)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = [self._loaded.get() for _ in range(self._loaded.qsize())]
        results = KVConnectorTransferResults(finished_recving={load.request for load in loads})
        if len(self._kv_cache_config.kv_cache_groups) > 1:  # Then vLLM takes all or nothing.
            results.failed_recving = {load.request for load in loads if load.missing}
        else:
            self._missing.update(block for load in loads for _, block in load.missing)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing, self._missing = self._missing, set()
        return missing

    def _needs_no_step(self, *args: Any, **kwargs: Any) -> None:
        """Pages come and go on the connector's thread."""

    wait_for_layer_load = save_kv_layer = wait_for_save = _needs_no_step


def _page_group(manager: Any) -> PageGroup:
    if type(manager) is MambaManager:
        return PageGroup(manager.block_size, reach=1, is_recurrent=True)
    if type(manager) is SlidingWindowManager:
        return PageGroup(manager.block_size, _LONG - manager.get_num_skipped_tokens(_LONG))
    return PageGroup(manager.block_size)


def _why_not_movable(config: Any, cache: Any, managers: Any) -> str:
    parallel = config.parallel_config
    if not config.cache_config.enable_prefix_caching:
        return "vLLM has no prefix caching for this model"
    for id, manager in enumerate(managers):
        is_known = type(manager) in (FullAttentionManager, SlidingWindowManager, MambaManager)
        if not is_known or id not in cache.prefix_cacheable_group_ids:
            return f"kvferry can't copy what this model keeps in vLLM's {type(manager).__name__}"
        mode = getattr(config.cache_config, "mamba_cache_mode", "align")
        if type(manager) is MambaManager and mode != "align":
            return f"vLLM keeps recurrent state in the mode {mode}"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "context parallelism spreads a block over ranks"
    return ""


def _unname_ranks_memory() -> None:
    """CPU ranks talk through shared memory that would outlive a kill. By now all have mapped it."""
    if own := os.environ.get("VLLM_DIST_IDENT"):
        for file in Path("/dev/shm").glob(f"{own}-*-cpushm_*"):
            file.unlink(missing_ok=True)

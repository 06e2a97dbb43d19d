"""The KV connector that vLLM loads: once in its scheduler, and once in each worker."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvferry.engines.stream_engine import EngineStats
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.block_index import BlockIndex
from kvferry.engines.vllm.shards import BlockShards
from kvferry.protocol.block_hashes import HashChain
from kvferry.rpc.framing import msgpack_frame, receive_frames

log = logging.getLogger(__name__)


class NoMetadata(KVConnectorMetadata):
    """Empty, since the workers get their orders straight from the instance."""


@dataclass
class _Tracked:
    request: Any
    info: wire.RequestInfo
    hashes: HashChain
    began_at: int | None = None
    """How many tokens it reused when it was last admitted, once it is in a step."""
    listed_blocks: int = 0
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
        self._index = BlockIndex()
        self._steps = 0
        self._loaded = SimpleQueue[wire.Loaded]()
        self._missing: set[int] = set()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def _answer(self, call: wire.Frame) -> wire.Frame | None:
        match call:
            case wire.Locate(hashes):
                return wire.Located(self._index.locate(hashes))
            case wire.Measure():
                return wire.Measured(EngineStats(self._kv_cache_manager.usage, steps=self._steps))
            case wire.Read(blocks):
                return wire.ReadResult(self._shards.read(blocks))
            case wire.Write(blocks, data):
                self._shards.write(blocks, data)
            case wire.Loaded():
                self._loaded.put(call)
        return None

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        config, blocks = self._vllm_config, self._kv_cache_config.num_blocks - 1
        groups = kv_cache_manager.coordinator.single_type_managers
        self._block_size: int = groups[0].block_size
        self._why_not_movable = _why_not_movable(config, groups)
        if self._why_not_movable:  # Then a token doesn't take one slot of one block.
            blocks = get_kv_cache_capacity(config, self._kv_cache_config)[0] // self._block_size
        hello = wire.SchedulerHello(
            blocks,
            self._block_size,
            config.scheduler_config.max_num_seqs,
            config.scheduler_config.max_num_batched_tokens,
            config.model_config.max_model_len,
            is_v2 := getattr(config, "use_v2_model_runner", True),
            is_v2 and not config.speculative_config,
            self._why_not_movable,
        )
        self._instance = _InstanceSocket(self._path, hello, self._answer)

    def on_new_request(self, request: Any) -> None:
        if request.kv_transfer_params:
            info = msgspec.convert(request.kv_transfer_params, wire.RequestInfo)
            if info.output:
                request.append_output_token_ids(info.output)
                request.take_prefill_stats()  # They would count those tokens as prompt.
            hashes = HashChain(info.root, request.all_token_ids, self._block_size)
            self._tracked[request.request_id] = _Tracked(request, info, hashes)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tracked = self._tracked.get(request.request_id)
        if not (tracked and tracked.info.preloads) or tracked.was_admitted:
            return 0, False
        missing = self._full_blocks(request) * self._block_size - num_computed_tokens
        return missing, missing > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not (tracked := self._tracked.get(request.request_id)):
            return
        if request.use_structured_output and not tracked.was_admitted:
            earlier = request.all_token_ids[tracked.info.prompt_tokens :]
            request.structured_output_request.grammar.accept_tokens(request.request_id, earlier)
        tracked.was_admitted, tracked.began_at, tracked.listed_blocks = True, None, 0
        if num_external_tokens:
            end = self._full_blocks(request)
            first = end - num_external_tokens // self._block_size
            ids = blocks.get_block_ids()[0][first:end]
            self._instance.send(wire.Offer(tracked.info.tag, request.request_id, first, ids))

    def build_connector_meta(self, scheduler_output: Any) -> NoMetadata:
        self._steps += bool(scheduler_output.num_scheduled_tokens)
        for id in scheduler_output.num_scheduled_tokens:
            if not (tracked := self._tracked.get(id)):
                continue
            if tracked.began_at is None:
                tracked.began_at = tracked.request.num_computed_tokens
                self._instance.send(wire.Scheduled(tracked.info.tag, tracked.began_at))
            self._list_blocks(tracked)
        return NoMetadata()

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """Its full blocks stay in the prefix cache, as the last to be evicted."""
        if tracked := self._tracked.pop(request.request_id, None):
            self._list_blocks(tracked)
        return False, None

    def _full_blocks(self, request: Any) -> int:
        return int(request.num_tokens - 1) // self._block_size

    def _list_blocks(self, tracked: _Tracked) -> None:
        request = tracked.request
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        # Until a step of its own has finished, what it reused may be a neighbour's promise.
        if self._why_not_movable or tracked.began_at is None or computed <= tracked.began_at:
            return
        end = min(computed // self._block_size, self._full_blocks(request))
        if end > tracked.listed_blocks:
            blocks = self._kv_cache_manager.get_blocks(request.request_id).blocks[0]
            for block in blocks[tracked.listed_blocks : end]:
                if block.block_hash is None:
                    break
                self._index.add(tracked.hashes.full(tracked.listed_blocks), block)
                tracked.listed_blocks += 1
            if computed < request.num_prompt_tokens and not tracked.info.preloads:
                tokens = tracked.listed_blocks * self._block_size
                self._instance.send(wire.Listed(tracked.info.tag, tokens))

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        _unname_ranks_memory()
        shard_bytes, layout = 0, ""
        caches, blocks = list(kv_caches.values()), self._kv_cache_config.num_blocks
        if len(self._kv_cache_config.kv_cache_groups) == 1 and BlockShards.can_copy(caches, blocks):
            self._shards = BlockShards(caches, blocks)
            shard_bytes, layout = self._shards.shard_bytes, self._shards.layout
        hello = wire.WorkerHello(get_tensor_model_parallel_rank(), shard_bytes, layout)
        self._instance = _InstanceSocket(self._path, hello, self._answer)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loads = [self._loaded.get() for _ in range(self._loaded.qsize())]
        self._missing.update(block for load in loads for block in load.missing)
        return None, {load.request for load in loads}

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing, self._missing = self._missing, set()
        return missing

    def _needs_no_step(self, *args: Any, **kwargs: Any) -> None:
        """Blocks come and go on the connector's thread."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _needs_no_step


def _why_not_movable(config: Any, groups: Any) -> str | None:
    parallel = config.parallel_config
    if [type(group) for group in groups] != [FullAttentionManager]:
        return "it has sliding-window or recurrent layers"
    if not config.cache_config.enable_prefix_caching:
        return "vLLM has no prefix caching for it"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "context parallelism spreads a block over ranks"
    return None


def _unname_ranks_memory() -> None:
    """CPU ranks talk through shared memory that would outlive a kill. By now all have mapped it."""
    if own := os.environ.get("VLLM_DIST_IDENT"):
        for file in Path("/dev/shm").glob(f"{own}-*-cpushm_*"):
            file.unlink(missing_ok=True)

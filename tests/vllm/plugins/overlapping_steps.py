"""Runs the connector in vLLM's asynchronous scheduler, which GPUs use and the CPU build can't.

The model is made up: a slot of KV, or a state, is the tuple of the tokens up to it. Requests share
prefixes, and are preempted and aborted. Whatever is listed or reused must hold what its hash says.
"""

import random
import sys
from collections import Counter, deque
from pathlib import Path

import msgspec
import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvferry.engines.vllm import connector, wire
from kvferry.protocol.block_hashes import HashChain

SIZE, BLOCKS, STEPS = 16, 48, 1500
HEADS = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
FULL = specs.FullAttentionSpec(block_size=SIZE, **HEADS)
WINDOW = specs.SlidingWindowSpec(block_size=SIZE // 2, sliding_window=21, **HEADS)
STATE = specs.MambaSpec(
    block_size=SIZE, shapes=((1,),), dtypes=(torch.float32,), mamba_cache_mode="align"
)


def make_scheduler(model, other):
    config = VllmConfig(
        model_config=ModelConfig(model, skip_tokenizer_init=True, dtype="float32"),
        cache_config=CacheConfig(block_size=SIZE),
        scheduler_config=SchedulerConfig(
            max_model_len=1024, is_encoder_decoder=False, max_num_batched_tokens=64, max_num_seqs=6
        ),
        kv_transfer_config=KVTransferConfig(
            kv_connector="Connector",
            kv_connector_module_path=connector.__name__,
            kv_role="kv_both",
            kv_connector_extra_config={"socket": ""},
        ),
    )
    config.scheduler_config.async_scheduling = True
    config.cache_config.num_gpu_blocks, config.cache_config.mamba_cache_mode = BLOCKS, "align"
    groups = [specs.KVCacheGroupSpec([str(id)], spec) for id, spec in enumerate((FULL, other))]
    cache = specs.KVCacheConfig(BLOCKS, [], groups, prefix_cache_retention_interval=0)
    return AsyncScheduler(config, cache, StructuredOutputManager(config), SIZE, other.block_size)


def next_token(tokens):
    return hash(tuple(tokens)) % 100


class Run:
    def __init__(self, scheduler, hash_size):
        self.scheduler, self.layout = scheduler, scheduler.connector._layout
        self.hasher = get_request_block_hasher(hash_size, sha256)
        self.random, self.seen = random.Random(0), Counter()
        self.memory, self.in_flight, self.tokens = {}, deque(), {}

    def add(self, tag):
        earlier = self.random.choice([[], *list(self.tokens.values())[-8:]])[:90]
        prompt = [*earlier, *self.random.choices(range(100), k=self.random.randrange(1, 50))]
        info = {"kv_transfer_params": msgspec.to_builtins(wire.RequestInfo(tag, b"root"))}
        sampling = SamplingParams(max_tokens=self.random.randrange(1, 90), extra_args=info)
        self.tokens[str(tag)] = list(prompt)
        self.scheduler.add_request(
            Request(str(tag), prompt, sampling, None, block_hasher=self.hasher)
        )

    def holds(self, block, page, tokens):
        """Whether the block has the page's part of the KV of `tokens`."""
        group = self.layout.groups[page.group]
        start, size = page.position * group.page_size, group.page_size
        if group.is_recurrent:
            return self.memory.get((block, 0)) == ("state", *tokens[: start + size])
        slots = range(start, min(start + size, len(tokens)))
        return all(
            self.memory.get((block, n % size)) == (page.group, *tokens[: n + 1]) for n in slots
        )

    def schedule(self):
        output, chunks = self.scheduler.schedule(), []
        for id, count in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[id]
            tables = self.scheduler.kv_cache_manager.get_block_ids(id)
            end = request.num_computed_tokens
            chunks.append((id, end - count, end, tables, request.is_prefill_chunk))
        self.seen["preempted"] += len(output.preempted_req_ids)
        self.in_flight.append((output, chunks))

    def finish_step(self):
        (output, chunks), sampled = self.in_flight.popleft(), []
        for id, start, end, tables, is_chunk in chunks:
            tokens = self.tokens[id]
            for page in self.layout.pages(0, start) if start else ():
                assert self.holds(tables[page.group][page.position], page, tokens[:start])
            self.write(tokens, start, end, tables)
            if not is_chunk and end == len(tokens):
                tokens.append(next_token(tokens))
            sampled.append([] if is_chunk else [tokens[end]])
        ids = [chunk[0] for chunk in chunks]
        result = ModelRunnerOutput(ids, {id: n for n, id in enumerate(ids)}, sampled)
        self.scheduler.update_from_output(output, result)

    def write(self, tokens, start, end, tables):
        for id, (group, table) in enumerate(zip(self.layout.groups, tables, strict=True)):
            size = group.page_size
            if group.is_recurrent:
                self.memory[table[(end - 1) // size], 0] = ("state", *tokens[:end])
            for n in () if group.is_recurrent else range(start, end):
                self.memory[table[n // size], n % size] = (id, *tokens[: n + 1])

    def can_read(self, tokens):
        """Whether all that it takes to continue is listed. Whatever is listed must be right."""
        pages = self.layout.pages(0, len(tokens))
        hashes = self.layout.hashes(HashChain(b"root", tokens, SIZE), pages, len(tokens))
        found = [self.ask(wire.Locate([page_hash])).places for page_hash in hashes]
        for page, places in zip(pages, found, strict=True):
            assert all(self.holds(block, page, tokens) for (_, block), _ in places)
        return all(found)

    def ask(self, call):
        return self.scheduler.connector._answer_in_scheduler(call)

    def stop(self, request):
        tokens = request.all_token_ids[:-1]
        self.ask(wire.ListTail(int(request.request_id), len(tokens)))
        self.seen["stopped"] += 1
        self.seen["whole"] += self.can_read(tokens)
        end = len(tokens) // SIZE * SIZE
        ends = (end, max(0, end - SIZE))
        self.seen["to within two blocks"] += any(self.can_read(tokens[:n]) for n in ends)
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def play(self):
        for step in range(STEPS):
            if len(self.scheduler.requests) < 6 and self.random.random() < 0.3:
                self.add(step)
            self.schedule()
            decoding = [r for r in self.scheduler.running if r.num_output_tokens > 1]
            decoding = [r for r in decoding if not r.num_preemptions]
            if decoding and self.random.random() < 0.06:
                self.stop(self.random.choice(decoding))
            tokens = self.random.choice([[], *list(self.tokens.values())[-12:]])
            self.can_read(tokens[: self.random.randrange(len(tokens) // SIZE + 1) * SIZE])
            if len(self.in_flight) == 2:
                self.finish_step()
        self.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        while self.in_flight:
            self.finish_step()
        self.seen["held"] = round(self.scheduler.kv_cache_manager.usage * BLOCKS)
        return self.seen


class _NoInstance:
    def __init__(self, *args):
        pass

    def send(self, frame):
        pass


if __name__ == "__main__":
    connector._InstanceSocket = _NoInstance
    init_none_hash(sha256)
    results = {
        name: Run(make_scheduler(sys.argv[1], other), other.block_size).play()
        for name, other in {"window": WINDOW, "state": STATE}.items()
    }
    Path(sys.argv[2]).write_bytes(msgspec.json.encode(results))

"""One vLLM that gives embeddings. No KV outlasts a request, so it needs no connector."""

from contextlib import AsyncExitStack
from pathlib import Path

from kvferry.engines.http import Http, as_object
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.remote.embeddings import embed, own_limit, trial_job, vllm_body
from kvferry.engines.stream_engine import EngineStats, Job, OnJobEvent, WithoutKv
from kvferry.engines.vllm.command import make_command
from kvferry.engines.vllm.devices import starting_in_turn
from kvferry.engines.vllm.process import VllmProcess
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.types import Capacity

_BLOCK_SIZE, _MAX_SEQUENCES = 16, 256


class VllmEmbeddingEngine(WithoutKv):
    def __init__(self, plan: Plan, assignment: DeviceAssignment) -> None:
        self._plan = plan
        self._assignment = assignment
        self._cleanup = AsyncExitStack()

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def open(self, folder: str) -> Capacity:
        plan, home = self._plan, Path(folder)
        self._http = Http("vLLM", "http://localhost", None, str(home / "http"))
        self._cleanup.push_async_callback(self._http.close)
        command = make_command(plan, self._assignment, home, with_connector=False)
        command.socket.touch()  # Its loss shows that someone has cleaned the folder.
        async with starting_in_turn(self._assignment):
            self._process = VllmProcess(command)
            self._cleanup.push_async_callback(self._process.stop)
            await self._process.wait_until_serving(self._http)
            # A first step may compile kernels. No request should wait for that.
            await self.generate(trial_job([0]), lambda _: None)
        card = as_object(await self._http.text("/v1/models"))["data"][0]
        sequences = plan.settings.max_num_seqs or _MAX_SEQUENCES
        return Capacity(
            blocks=sequences * blocks_for(plan.max_model_len, _BLOCK_SIZE),
            block_size=_BLOCK_SIZE,
            block_bytes=0,
            max_sequences=sequences,
            max_step_tokens=plan.settings.max_num_batched_tokens or 0,
            max_length=own_limit(plan, card["max_model_len"]),
            abilities=frozenset({"token_ids", "cache_salt"}),
        )

    async def probe(self) -> EngineStats:
        async with self._process.probing(self._http):
            return EngineStats()

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
        await embed(self._http, job, on_event, vllm_body(job), self._plan.embedding_size)

"""An upstream that gives embeddings."""

import math
import struct

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvferry.engines.http import Http
from kvferry.engines.plan import Plan
from kvferry.engines.remote.dialects import Json
from kvferry.engines.remote.engine import SAMPLE, RemoteEngine
from kvferry.engines.remote.upstream import TRIAL_ROOT
from kvferry.engines.stream_engine import Job, JobStarted, OnJobEvent, Produced
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.types import Ability, Capacity, SamplingParams

_FLOAT_BYTES = 4
_OPENAI_PATH = "/v1/embeddings"


class _Item(Struct):
    embedding: list[float] | bytes
    """As bytes, it came in base64."""


class _EmbeddingsReply(Struct):
    data: list[_Item] = []
    embeddings: list[list[float]] = []
    """Ollama's."""


def trial_job(tokens: list[int]) -> Job:
    return Job(TRIAL_ROOT, tokens, len(tokens), SamplingParams(max_tokens=1))


def own_limit(plan: Plan, length: int | None) -> int | None:
    """A capacity's limit keeps a token for output, so it has none if the plan's is enough."""
    return length if length and length < plan.max_model_len else None


def vllm_body(job: Job) -> Json:
    return {"input": job.tokens, "cache_salt": job.root.hex(), "encoding_format": "base64"}


async def embed(
    http: Http, job: Job, on_event: OnJobEvent, body: Json, size: int, path: str = _OPENAI_PATH
) -> None:
    """Ask a server for one embedding of `size` numbers, and end the job with it."""
    async with http.request(path, body, lambda: on_event(JobStarted()), job.trace) as response:
        page = await response.read()
    try:
        reply = msgspec.json.decode(page, type=_EmbeddingsReply)
        (found,) = [item.embedding for item in reply.data] or reply.embeddings
        vector = found if isinstance(found, bytes) else struct.pack(f"<{len(found)}f", *found)
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise EngineError(f"{http.name} sent no embedding that kvferry can read: {error}") from None
    if len(vector) != size * _FLOAT_BYTES:
        theirs = len(vector) // _FLOAT_BYTES
        raise RefusalError(f"{http.name} gives {theirs} dimensions, but this model has {size}.")
    if not all(map(math.isfinite, struct.unpack(f"<{size}f", vector))):
        raise RefusalError(f"{http.name}'s embedding isn't finite. Serve the model in float32.")
    on_event(Produced([], "stop", embedding=vector))


class RemoteEmbeddingEngine(RemoteEngine):
    async def open(self, folder: str) -> Capacity:
        capacity, plan = await super().open(folder), self._plan
        if self._kind == "vllm" and not plan.settings.kv_blocks:
            # An encoder keeps no KV, so vLLM reports a cache of one block.
            each = blocks_for(plan.max_model_len, capacity.block_size)
            capacity = replace(capacity, blocks=capacity.max_sequences * each)
        return replace(capacity, max_length=own_limit(plan, capacity.max_length))

    async def _learn(self, kind: str) -> frozenset[Ability]:
        assert self._plan.pooling
        self._kind = kind
        await self._try_request()
        # Any other pooling needs every token's output, so a server can't reuse a prefix for it.
        may_reuse = self._plan.pooling.modes == ("lasttoken",)
        salts: set[Ability] = {"cache_salt"} if kind == "vllm" or not may_reuse else set()
        return self._dialect.abilities & {"token_ids"} | salts

    async def _try_request(self) -> None:
        await self._run(trial_job(self._trial_tokens(SAMPLE)), lambda _: None)

    async def _run(self, job: Job, on_event: OnJobEvent) -> None:
        body: Json = {"model": self._model} if self._model else {}
        path = _OPENAI_PATH
        if self._kind == "vllm":
            body |= vllm_body(job)
        elif "token_ids" in self._dialect.abilities:
            body["input"] = job.tokens
        else:
            body["input"] = self._codec.embedding_input(job.tokens)
        if self._kind == "ollama":  # Its /v1/embeddings would silently cut a long text.
            body, path = body | {"truncate": False}, "/api/embed"
        try:
            await embed(self._http, job, on_event, body, self._plan.embedding_size, path)
        except EngineError as error:
            if "too large to process" in str(error):  # llama.cpp gives a 500 for that.
                raise RefusalError(str(error)) from None
            raise

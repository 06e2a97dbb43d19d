"""One unmodified vLLM: requests go through its HTTP API, and blocks through our connector."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from kvferry.engines.http import Http
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.remote.dialects import Json, StreamEvent, Vllm
from kvferry.engines.remote.stream import read_events
from kvferry.engines.stream_engine import (
    Computed,
    EngineStats,
    Job,
    JobStarted,
    OnJobEvent,
    Preloaded,
    Produced,
)
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.command import DataParallel, make_command
from kvferry.engines.vllm.connectors import Connectors
from kvferry.engines.vllm.devices import starting_in_turn
from kvferry.engines.vllm.process import VllmProcess
from kvferry.kv.blocks import Blocks
from kvferry.protocol.block_hashes import BlockHash, HashChain, engine_root
from kvferry.protocol.errors import EngineError
from kvferry.protocol.types import EVERY_ABILITY, Ability, Capacity, SamplingParams

log = logging.getLogger(__name__)

Listener = Callable[[wire.ConnectorEvent], None]

_POLL_S = 0.1
_READ_AHEAD_BYTES = 16 << 20
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)
_LEFT_TO_OUR_SAMPLER: Json = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": None,
}


class VllmEngine:
    def __init__(
        self, plan: Plan, assignment: DeviceAssignment, ranks: DataParallel | None = None
    ) -> None:
        self._ranks = ranks
        self._plan = plan
        self._assignment = assignment
        self._connectors = Connectors(self._on_event)
        self._listeners: dict[int, Listener] = {}
        self._tags = count()

    async def open(self, folder: str) -> Capacity:
        async with starting_in_turn(self._assignment):
            return await self._open(Path(folder))

    async def _open(self, home: Path) -> Capacity:
        self._server = await asyncio.start_unix_server(
            self._connectors.accept, home / "connector", limit=_READ_AHEAD_BYTES
        )
        self._command = make_command(self._plan, self._assignment, home, self._ranks)
        self._process = VllmProcess(self._command)
        self._http = Http("vLLM", "http://localhost", None, str(home / "http"))
        while not await self._is_serving():
            await self._process.check()
            await asyncio.sleep(_POLL_S)
        hello = self._connectors.settle()
        self._block_size, self._takes_output = hello.block_size, hello.takes_output
        # Its first step may compile kernels. Let no request wait for that.
        await self.generate(Job(b"first step", [0], 1, _ONE_TOKEN), lambda _: None)
        return Capacity(
            hello.blocks,
            hello.block_size,
            self._connectors.block_bytes,
            hello.max_sequences,
            hello.max_step_tokens,
            hello.max_length,
            self._abilities(hello),
            layout=self._connectors.layout,
        )

    async def probe(self) -> EngineStats:
        await self._process.check()
        try:
            await self._http.text("/health")
            return await self._connectors.stats()
        except EngineError as error:
            raise EngineError(f"{error} {self._process.last_error}") from None

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
        def listen(event: wire.ConnectorEvent) -> None:
            if isinstance(event, wire.Scheduled):
                on_event(JobStarted(event.reused_tokens))
            elif isinstance(event, wire.Listed):
                on_event(Computed(event.tokens))

        with self._listening(listen) as tag:
            await self._run(
                job, tag, lambda e: on_event(Produced(e.tokens or [], e.finish, e.logprobs))
            )

    async def pin_blocks(self, hashes: list[BlockHash]) -> list[memoryview]:
        with suppress(EngineError):  # The next probe deals with that.
            return await self._connectors.read(hashes)
        return []

    async def preload(
        self, root: BlockHash, tokens: list[int], fetch: Callable[[list[BlockHash]], Blocks]
    ) -> Preloaded:
        """Sends a request for one token, and supplies its prompt's KV, which stays cached."""
        inbox = asyncio.Queue[wire.ConnectorEvent | None]()
        job, copied = Job(root, tokens, len(tokens), _ONE_TOKEN), 0
        with self._listening(inbox.put_nowait) as tag:
            request = asyncio.create_task(self._run(job, tag, lambda _: None, preloads=True))
            request.add_done_callback(lambda _: inbox.put_nowait(None))
            try:
                if isinstance(event := await inbox.get(), wire.Offer):
                    if not (copied := await self._fill(job, event, fetch)):
                        return Preloaded(event.first * self._block_size, 0)
                    event = await inbox.get()
                if not isinstance(event, wire.Scheduled):
                    await request
                    return Preloaded(0, copied)
                if event.reused_tokens == len(tokens) - 1:  # Otherwise it would compute the rest.
                    await request
                return Preloaded(event.reused_tokens, copied)
            finally:
                request.cancel()
                while not inbox.empty():
                    self._decline(inbox.get_nowait())

    async def _fill(
        self, job: Job, offer: wire.Offer, fetch: Callable[[list[BlockHash]], Blocks]
    ) -> int:
        chain, written = HashChain(self._root(job), job.tokens, self._block_size), 0
        hashes = [chain.full(offer.first + index) for index in range(len(offer.blocks))]
        try:
            async with aclosing(fetch(hashes)) as arriving:
                written = await self._connectors.fill(offer.blocks, arriving)
        finally:
            self._connectors.finish(offer, written)
        return written

    async def _run(
        self,
        job: Job,
        tag: int,
        on_output: Callable[[StreamEvent], None],
        *,
        preloads: bool = False,
    ) -> None:
        sampling, has_our_sampler = job.sampling, self._command.has_our_sampler
        # vLLM samples by seed and position. Its seeds are signed, and -1 means none.
        own: Json = {"seed": seed if (seed := sampling.seed - 2**63) != -1 else 0}
        # With no penalties added to it, since vLLM refuses a bias under speculative decoding.
        own["logit_bias"] = {str(token): amount for token, amount in sampling.logit_bias} or None
        if sampling.grammar:
            own["structured_outputs"] = {"grammar": sampling.grammar}
        if has_our_sampler:
            own |= _LEFT_TO_OUR_SAMPLER
        # Penalties tell prompt from output, so either vLLM or our sampler must know which is which.
        cut = job.prompt_tokens if self._takes_output else len(job.tokens)
        info = wire.RequestInfo(
            tag,
            self._root(job),
            preloads,
            sampling if has_our_sampler else None,
            job.prompt_tokens,
            job.tokens[cut:],
        )
        own["kv_transfer_params"] = msgspec.to_builtins(info)
        dialect = Vllm(Job(job.root, job.tokens[:cut], job.prompt_tokens, sampling, job.trace))
        body = dialect.body(dialect.job.tokens) | own
        async with aclosing(read_events(self._http, dialect, body)) as events:
            async for event in events:
                on_output(event)

    def _root(self, job: Job) -> BlockHash:
        return engine_root(job.root, self._connectors.layout)

    @contextmanager
    def _listening(self, listener: Listener) -> Iterator[int]:
        self._listeners[tag := next(self._tags)] = listener
        try:
            yield tag
        finally:
            del self._listeners[tag]

    def _on_event(self, event: wire.ConnectorEvent) -> None:
        self._listeners.get(event.tag, self._decline)(event)

    def _decline(self, event: wire.Frame | None) -> None:
        """vLLM holds offered blocks until it is told, even if their request is gone."""
        if isinstance(event, wire.Offer):
            self._connectors.finish(event, written=0)

    async def _is_serving(self) -> bool:
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(10 * _POLL_S):
                await self._http.text("/health")
                return True
        return False

    def _abilities(self, hello: wire.SchedulerHello) -> frozenset[Ability]:
        abilities = set(EVERY_ABILITY)
        if hello.why_not_movable or not self._connectors.can_copy:
            abilities.remove("kv")
            why = hello.why_not_movable or "kvferry doesn't know its layout"
            log.warning("This model's KV can't move, as %s. It is recomputed.", why)
        if not (hello.samples_by_position or self._command.has_our_sampler):
            abilities.remove("same_draws")
            log.warning("With these flags of vLLM's, a move may change an answer.")
        return frozenset(abilities)

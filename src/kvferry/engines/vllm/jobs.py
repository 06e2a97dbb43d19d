"""Sends jobs to vLLM's HTTP API, and routes what its connector says about each."""

from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from itertools import count

import msgspec

from kvferry.engines.http import Http
from kvferry.engines.remote.dialects import Json, StreamEvent, Vllm
from kvferry.engines.remote.stream import read_events
from kvferry.engines.stream_engine import Job
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.adapters import Adapters
from kvferry.engines.vllm.connectors import Connectors
from kvferry.protocol.block_hashes import BlockHash, engine_root
from kvferry.protocol.errors import RefusalError
from kvferry.protocol.types import SamplingParams

Listener = Callable[[wire.ConnectorEvent], None]

ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)

_LEFT_TO_OUR_SAMPLER: Json = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": None,
}


class Jobs:
    def __init__(self, http: Http, adapters: Adapters, *, has_our_sampler: bool) -> None:
        self.connectors = Connectors(self._on_event)
        self.hello: wire.SchedulerHello | None = None
        """It stays None if vLLM runs without our connector."""
        self._http = http
        self._adapters = adapters
        self._has_our_sampler = has_our_sampler
        self._listeners: dict[int, Listener] = {}
        self._tags = count()

    def root(self, root: BlockHash) -> BlockHash:
        return engine_root(root, self.connectors.layout) if self.hello else root

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[int]:
        """Yields a tag for one job."""
        self._listeners[tag := next(self._tags)] = listener
        try:
            yield tag
        finally:
            del self._listeners[tag]

    def decline(self, event: wire.Frame | None) -> None:
        """vLLM holds offered blocks until it is told, even if their request is gone."""
        if isinstance(event, wire.Offer):
            self.connectors.finish(event, written=0)

    async def run(
        self,
        job: Job,
        tag: int,
        on_output: Callable[[StreamEvent], None],
        *,
        preloads: bool = False,
    ) -> None:
        sampling, hello = job.sampling, self.hello
        # vLLM samples by seed and position. Its seeds are signed, and -1 means none.
        own: Json = {"seed": seed if (seed := sampling.seed - 2**63) != -1 else 0}
        if hello:  # With no penalties added, since vLLM refuses a bias under speculative decoding.
            own["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias} or None
        if sampling.grammar:
            if job.output_tokens and not hello:
                why = "Without kvferry's connector, vLLM can't take up a grammar halfway."
                raise RefusalError(why)
            own["structured_outputs"] = {"grammar": sampling.grammar}
        if self._has_our_sampler:
            own |= _LEFT_TO_OUR_SAMPLER
        # Penalties tell prompt from output, so either vLLM or our sampler must know which is which.
        cut = job.prompt_tokens if hello and hello.takes_output else len(job.tokens)
        if hello or self._has_our_sampler:
            info = wire.RequestInfo(
                tag,
                self.root(job.root),
                preloads,
                sampling if self._has_our_sampler else None,
                job.prompt_tokens,
                job.tokens[cut:],
            )
            own["kv_transfer_params"] = msgspec.to_builtins(info)
        dialect = Vllm(Job(job.root, job.tokens[:cut], job.prompt_tokens, sampling, job.trace))
        body = dialect.body(dialect.job.tokens) | own
        async with (
            self._adapters.using(job.adapter) as model,
            aclosing(read_events(self._http, dialect, body | {"model": model})) as events,
        ):
            async for event in events:
                on_output(event)

    def _on_event(self, event: wire.ConnectorEvent) -> None:
        self._listeners.get(event.tag, self.decline)(event)

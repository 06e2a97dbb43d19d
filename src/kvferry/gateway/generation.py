"""The choices of one HTTP request. Each is a request of its own, and moves and resumes alone."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from kvferry.gateway.generation_request import EmbeddingRequest, GenerationRequest
from kvferry.gateway.output_processor import OutputDelta, OutputProcessor
from kvferry.gateway.request_host import Gateway, Listener
from kvferry.gateway.state.attempts import Origin, Request
from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.errors import Failure

_MOST_WAITING = 16
"""This keeps one generation from filling the queue, or timing out behind its own choices."""
_MOST_EMBEDDINGS = 64
"""An embedding counts as waiting until it is done, so this also bounds their batches."""
_MOST_WAITING_TOKENS = 1 << 16
"""Opening a choice hashes its prompt, on the event loop."""
_CHOICE_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 8 << 10, 100, 400
_EMBEDDING_COPIES = {"float": 11, "base64": 4}
"""An embedding's bytes, and its larger JSON, which the whole reply then copies."""


class TokenCounts(NamedTuple):
    prompt: int
    cached: int
    output: int


class Generation:
    """A prompt's first choice leads. The others start at its first token, and share its blocks."""

    def __init__(
        self,
        gateway: Gateway,
        requests: list[Request],
        body: GenerationRequest,
        make_processor: Callable[[int, RequestState], OutputProcessor],
        origin: Origin,
        other_bytes: int,
    ) -> None:
        self.is_over = False
        """Whether all output has been read."""
        self.failure: Failure | None = None
        self._gateway = gateway
        self._requests = requests
        self._per_prompt = body.n
        self._make_processor = make_processor
        self._origin = origin
        self.processors: dict[int, OutputProcessor] = {}
        self._unfinished: list[OutputProcessor] = []
        self._unopened = list(range(len(requests)))
        longest = max(len(request.prompt) for request in requests)
        most = _MOST_EMBEDDINGS if body.is_embedding else _MOST_WAITING
        self._most_waiting = max(1, min(most, _MOST_WAITING_TOKENS // longest))
        sampling = requests[0].sampling
        prompt_tokens = sum(len(request.prompt) for request in requests[:: body.n])
        self._fixed_bytes = other_bytes + len(sampling.grammar or "") + 4 * prompt_tokens
        self._fixed_bytes += _CHOICE_BYTES * len(requests)
        logprobs = 0 if sampling.logprobs is None else sampling.logprobs + 1
        self._token_bytes = _TOKEN_BYTES + _LOGPROB_BYTES * logprobs
        self._embedding_copies = (
            _EMBEDDING_COPIES[body.encoding_format] if isinstance(body, EmbeddingRequest) else 0
        )

    @property
    def held_bytes(self) -> int:
        """An estimate of the memory that this generation holds."""
        return self._fixed_bytes + self.output_bytes

    @property
    def output_bytes(self) -> int:
        return sum(
            self._token_bytes * len(one.state.output)
            + self._embedding_copies * len(one.state.embedding)
            for one in self.processors.values()
        )

    @property
    def early_failure(self) -> Failure | None:
        """Why a choice ended before its first token. The HTTP status can still report that."""
        ends = (processor.state.end for processor in self._unfinished if not processor.state.output)
        return next((end for end in ends if isinstance(end, Failure)), None)

    @property
    def only_processor(self) -> OutputProcessor | None:
        return self.processors[0] if len(self._requests) == 1 else None

    def start(self, on_update: Listener) -> None:
        self._on_update = on_update
        self._open_more()

    def notify(self) -> None:
        self._gateway.notify(self._on_update)

    def read(self) -> list[OutputDelta]:
        if self._unopened and not (self.is_over or self.early_failure):
            self._open_more()
        deltas: list[OutputDelta] = []
        for processor in self._unfinished:
            if processor.read(deltas):
                self.notify()
            elif processor.check:
                self._gateway.close(processor.state.request.id, "stop")
                processor.check.remove_done_callback(self._on_checked)
                processor.check.add_done_callback(self._on_checked)
            elif processor.finish or processor.failure or processor.state.end:
                self._on_end(processor)
        return deltas

    def close(self, why: Failure) -> None:
        self._close_choices(why)
        if not self.is_over:
            self.failure, self.is_over = why, True
        self.notify()

    def end(self, why: Failure) -> None:
        """Clean up after the reply. Any choice that is still running ends for this reason."""
        self._close_choices(why)
        self._keep_place(False)
        self.is_over = True
        self._gateway.cancel_notify(self._on_update)
        del self._on_update  # It refers to the reply, and that to this.
        for processor in self.processors.values():
            if processor.check:
                processor.check.cancel()
            if processor.hops:
                processor.hops.seal()

    def count_tokens(self) -> TokenCounts:
        leaders = [one for i, one in self.processors.items() if not i % self._per_prompt]
        return TokenCounts(
            prompt=sum(len(leader.state.request.prompt) for leader in leaders),
            cached=sum(leader.state.cached_tokens for leader in leaders),
            output=sum(processor.tokens_read for processor in self.processors.values()),
        )

    def _on_checked(self, _check: object) -> None:
        if not self.is_over:
            self.notify()

    def _on_end(self, processor: OutputProcessor) -> None:
        self._unfinished = [other for other in self._unfinished if other is not processor]
        if processor.failure:
            self._gateway.close(processor.state.request.id, processor.failure)
            self.failure = self.failure or processor.failure
        elif processor.finish:  # perhaps at a stop string, which only the gateway can see
            self._gateway.close(processor.state.request.id, processor.finish)
        elif isinstance(processor.state.end, Failure):
            self.failure = self.failure or processor.state.end
        self.is_over = bool(self.failure) or not (self._unfinished or self._unopened)

    def _close_choices(self, why: Failure) -> None:
        for processor in self._unfinished:
            self._gateway.close(processor.state.request.id, why)

    def _open_more(self) -> None:
        waiting = sum(not _has_begun(processor) for processor in self._unfinished)
        ready = (i for i in self._unopened if not i % self._per_prompt or self._leader_of(i))
        for index in list(islice(ready, self._most_waiting - waiting)):
            self._unopened.remove(index)
            request, leader = self._requests[index], self._leader_of(index)
            state = self._gateway.open(request, self._on_update, self._origin, leader, index > 0)
            self.processors[index] = processor = self._make_processor(index, state)
            self._unfinished.append(processor)
        self._keep_place(bool(self._unopened))

    def _keep_place(self, is_kept: bool) -> None:
        """All open choices may end before the next are opened, and no limit refuses those."""
        if len(self._requests) > 1 and (first := self.processors.get(0)):
            self._gateway.keep_place(first.state, is_kept)

    def _leader_of(self, index: int) -> RequestState | None:
        """The leader, once it has computed the prompt. If it fails first, the generation fails."""
        leader = self.processors.get(index - index % self._per_prompt)
        is_ready = leader and (leader.state.output or type(leader.state.end) is str)
        return leader.state if leader and is_ready else None


def _has_begun(processor: OutputProcessor) -> bool:
    return bool(processor.state.output or processor.state.end)

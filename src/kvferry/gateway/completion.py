"""The choices of one HTTP request. Each is a request of its own, and moves and resumes alone."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from kvferry.gateway.gateway import Gateway, Listener
from kvferry.gateway.output_processor import OutputDelta, OutputProcessor
from kvferry.gateway.state.attempts import Origin, Request
from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.errors import Failure

_MOST_WAITING = 16
"""So that one completion neither fills the queue, nor runs out of time behind itself."""
_MOST_WAITING_TOKENS = 1 << 16
"""Opening a choice hashes its prompt, on the event loop."""
_CHOICE_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 8 << 10, 100, 400


class Completion:
    """A prompt's first choice leads. The others start at its first token, and share its blocks."""

    def __init__(
        self,
        gateway: Gateway,
        requests: list[Request],
        per_prompt: int,
        make_answer: Callable[[int, RequestState], OutputProcessor],
        origin: Origin,
        other_bytes: int,
    ) -> None:
        self.is_over = False
        """Whether all has been read that ever will be."""
        self.failure: Failure | None = None
        self._gateway = gateway
        self._requests = requests
        self._per_prompt = per_prompt
        self._make_answer = make_answer
        self._origin = origin
        self.answers: dict[int, OutputProcessor] = {}
        self._unfinished: list[OutputProcessor] = []
        self._unopened = list(range(len(requests)))
        longest = max(len(request.prompt) for request in requests)
        self._most_waiting = max(1, min(_MOST_WAITING, _MOST_WAITING_TOKENS // longest))
        sampling = requests[0].sampling
        prompt_tokens = sum(len(request.prompt) for request in requests[::per_prompt])
        self._fixed_bytes = other_bytes + len(sampling.grammar or "") + 4 * prompt_tokens
        self._fixed_bytes += _CHOICE_BYTES * len(requests)
        logprobs = 0 if sampling.logprobs is None else sampling.logprobs + 1
        self._token_bytes = _TOKEN_BYTES + _LOGPROB_BYTES * logprobs

    @property
    def held_bytes(self) -> int:
        """An estimate."""
        return self._fixed_bytes + self.output_bytes

    @property
    def output_bytes(self) -> int:
        return self._token_bytes * sum(len(one.state.output) for one in self.answers.values())

    @property
    def stillborn(self) -> Failure | None:
        """Why a choice ended with no token, which a stream's head can still say."""
        ends = (answer.state.end for answer in self._unfinished if not answer.state.output)
        return next((end for end in ends if isinstance(end, Failure)), None)

    @property
    def lone_answer(self) -> OutputProcessor | None:
        return self.answers[0] if len(self._requests) == 1 else None

    def start(self, on_news: Listener) -> None:
        self._on_news = on_news
        self._open_more()

    def tell_again(self) -> None:
        self._gateway.tell(self._on_news)

    def read(self) -> list[OutputDelta]:
        if self._unopened and not self.is_over:
            self._open_more()
        pieces: list[OutputDelta] = []
        for answer in self._unfinished:
            if answer.read(pieces):
                self.tell_again()
            elif answer.check:
                self._gateway.close(answer.state.request.id, "stop")
                answer.check.remove_done_callback(self._on_checked)
                answer.check.add_done_callback(self._on_checked)
            elif answer.finish or answer.failure or answer.state.end:
                self._on_end(answer)
        return pieces

    def close(self, why: Failure) -> None:
        self._close_choices(why)
        if not self.is_over:
            self.failure, self.is_over = why, True
        self.tell_again()

    def end(self, why: Failure) -> None:
        """The reply is over. Any choice that isn't ends for this reason."""
        self._close_choices(why)
        self.is_over = True
        self._gateway.stop_telling(self._on_news)
        del self._on_news  # It refers to the reply, and that to this.
        for answer in self.answers.values():
            if answer.check:
                answer.check.cancel()
            if answer.hops:
                answer.hops.seal()

    def usage(self) -> dict[str, Any]:
        leaders = [one for i, one in self.answers.items() if not i % self._per_prompt]
        prompt = sum(len(leader.state.request.prompt) for leader in leaders)
        cached = sum(leader.state.cached_tokens for leader in leaders)
        output = sum(answer.tokens_read for answer in self.answers.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _on_checked(self, _check: object) -> None:
        if not self.is_over:
            self.tell_again()

    def _on_end(self, answer: OutputProcessor) -> None:
        self._unfinished = [other for other in self._unfinished if other is not answer]
        if answer.failure:
            self._gateway.close(answer.state.request.id, answer.failure)
            self.failure = self.failure or answer.failure
        elif answer.finish:  # perhaps at a stop string, which only the gateway can see
            self._gateway.close(answer.state.request.id, answer.finish)
        elif isinstance(answer.state.end, Failure):
            self.failure = self.failure or answer.state.end
        self.is_over = bool(self.failure) or not (self._unfinished or self._unopened)

    def _close_choices(self, why: Failure) -> None:
        for answer in self._unfinished:
            self._gateway.close(answer.state.request.id, why)

    def _open_more(self) -> None:
        waiting = sum(not _has_begun(answer) for answer in self.answers.values())
        ready = (i for i in self._unopened if not i % self._per_prompt or self._leader_of(i))
        for index in list(islice(ready, self._most_waiting - waiting)):
            self._unopened.remove(index)
            request, leader = self._requests[index], self._leader_of(index)
            state = self._gateway.open(request, self._on_news, self._origin, leader, index > 0)
            self.answers[index] = answer = self._make_answer(index, state)
            self._unfinished.append(answer)

    def _leader_of(self, index: int) -> RequestState | None:
        """Once it has computed the prompt. If it fails first, so does the completion."""
        leader = self.answers.get(index - index % self._per_prompt)
        is_ready = leader and (leader.state.output or type(leader.state.end) is str)
        return leader.state if leader and is_ready else None


def _has_begun(answer: OutputProcessor) -> bool:
    return bool(answer.state.output or answer.state.end)

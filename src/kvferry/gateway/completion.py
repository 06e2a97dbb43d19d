"""The choices of one HTTP request. Each is a request of its own, and moves and resumes alone."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from kvferry.gateway.answer import Answer, Piece
from kvferry.gateway.gateway import Gateway
from kvferry.ledger.hops import Hops
from kvferry.ledger.ledger import Ledger
from kvferry.ledger.records import Origin, Request
from kvferry.protocol.errors import Failure

_MOST_WAITING = 16
"""So that one completion neither fills the queue, nor runs out of time behind itself."""


class Completion:
    """A prompt's first choice leads. The others start at its first token, and share its blocks."""

    def __init__(
        self,
        gateway: Gateway,
        requests: list[Request],
        per_prompt: int,
        make_answer: Callable[[int, Ledger], Answer],
        origin: Origin,
    ) -> None:
        self.changed = asyncio.Event()
        self._gateway = gateway
        self._requests = requests
        self._per_prompt = per_prompt
        self._make_answer = make_answer
        self._origin = origin
        self._answers: dict[int, Answer] = {}
        self._hops: dict[int, Hops] = {}
        self._unopened = list(range(len(requests)))
        self._closed_with: Failure | None = None
        self._open_more()

    @property
    def has_news(self) -> bool:
        return bool(self.failure) or any(answer.has_unread for answer in self._answers.values())

    @property
    def is_finished(self) -> bool:
        return sum(bool(answer.finish) for answer in self._answers.values()) == len(self._requests)

    @property
    def failure(self) -> Failure | None:
        return self._closed_with or next(
            (a.failure for a in self._answers.values() if a.failure), None
        )

    def read(self) -> list[Piece]:
        self._open_more()
        pieces = []
        for answer in self._answers.values():
            pieces += (new := answer.read())
            if new and answer.finish:  # perhaps at a stop string, which only the gateway can see
                self._gateway.close(answer.ledger.request.id, answer.finish)
        return pieces

    def note_written(self, pieces: list[Piece], began: float) -> None:
        """A write of the chunks for `pieces` has just ended."""
        if self._hops and pieces:
            index = pieces[0].index
            samples, token_at = self._hops[index].samples, self._answers[index].read_token_at
            samples["detokenize"].append(began - (token_at or began))
            samples["stream"].append(time.monotonic() - began)

    def seal(self) -> None:
        for hops in self._hops.values():
            hops.seal()

    def close(self, why: Failure) -> None:
        self._closed_with = why
        self.changed.set()
        for answer in self._answers.values():
            self._gateway.close(answer.ledger.request.id, why)

    def usage(self) -> dict[str, Any]:
        leaders = [self._answers[i] for i in range(0, len(self._requests), self._per_prompt)]
        prompt = sum(len(leader.ledger.request.prompt) for leader in leaders)
        cached = sum(leader.ledger.cached_tokens for leader in leaders)
        output = sum(answer.tokens_read for answer in self._answers.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _open_more(self) -> None:
        if not self._unopened or self.failure:
            return
        waiting = sum(not _has_begun(answer) for answer in self._answers.values())
        ready = (i for i in self._unopened if not i % self._per_prompt or self._leader_of(i))
        for index in list(islice(ready, _MOST_WAITING - waiting)):
            self._unopened.remove(index)
            request, leader = self._requests[index], self._leader_of(index)
            ledger = self._gateway.open(request, self.changed, self._origin, leader, index > 0)
            self._answers[index] = self._make_answer(index, ledger)
            if ledger.witness:
                self._hops[index] = ledger.witness.hops

    def _leader_of(self, index: int) -> Ledger | None:
        """Once it has computed the prompt."""
        leader = self._answers.get(index - index % self._per_prompt)
        return leader.ledger if leader and _has_begun(leader) else None


def _has_begun(answer: Answer) -> bool:
    return bool(answer.ledger.output or answer.ledger.end)

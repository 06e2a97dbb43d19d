"""The choices of one HTTP request. Each is a request of its own, and moves and resumes alone."""

import asyncio
from collections.abc import Callable
from typing import Any

from kvferry.gateway.answer import Answer, Piece
from kvferry.gateway.gateway import Gateway
from kvferry.ledger.ledger import Ledger
from kvferry.ledger.records import Request
from kvferry.protocol.errors import Failure


class Completion:
    """A prompt's first choice leads. The others start at its first token, and share its blocks."""

    def __init__(
        self,
        gateway: Gateway,
        requests: list[Request],
        per_prompt: int,
        make_answer: Callable[[int, Ledger], Answer],
        tokenize_s: float,
    ) -> None:
        self.changed = asyncio.Event()
        self._gateway = gateway
        self._requests = requests
        self._per_prompt = per_prompt
        self._make_answer = make_answer
        self._tokenize_s = tokenize_s
        self._answers: list[Answer] = []
        self._closed_with: Failure | None = None
        self._leaders = [self._open(index) for index in range(0, len(requests), per_prompt)]
        self._unfollowed = list(self._leaders)

    @property
    def has_news(self) -> bool:
        return bool(self.failure) or any(answer.has_unread for answer in self._answers)

    @property
    def is_finished(self) -> bool:
        return sum(bool(answer.finish) for answer in self._answers) == len(self._requests)

    @property
    def failure(self) -> Failure | None:
        return self._closed_with or next((a.failure for a in self._answers if a.failure), None)

    def read(self) -> list[Piece]:
        self._open_followers()
        pieces = []
        for answer in self._answers:
            pieces += (new := answer.read())
            if new and answer.finish:  # perhaps at a stop string, which only the gateway can see
                self._gateway.close(answer.ledger.request.id, answer.finish)
        return pieces

    def close(self, why: Failure) -> None:
        self._closed_with, self._unfollowed = why, []
        self.changed.set()
        for answer in self._answers:
            self._gateway.close(answer.ledger.request.id, why)

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(leader.ledger.request.prompt) for leader in self._leaders)
        cached = sum(leader.ledger.cached_tokens for leader in self._leaders)
        output = sum(answer.tokens_read for answer in self._answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _open_followers(self) -> None:
        for leader in [a for a in self._unfollowed if a.has_unread]:
            self._unfollowed.remove(leader)
            if isinstance(leader.ledger.end, Failure):
                continue
            for index in range(leader.index + 1, leader.index + self._per_prompt):
                self._open(index, leader.ledger)

    def _open(self, index: int, leader: Ledger | None = None) -> Answer:
        ledger = self._gateway.open(self._requests[index], self.changed, self._tokenize_s, leader)
        self._answers.append(answer := self._make_answer(index, ledger))
        return answer

"""A ledger's tokens, read as text."""

from dataclasses import dataclass
from typing import Any

from kvferry.ledger.ledger import Ledger
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import Finish
from kvferry.tokenizer.stream import Detokenizer, StopStrings

_TOKENS_PER_READ = 256
"""So that a reader that has fallen behind doesn't hold up the event loop."""


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    tokens: list[int]
    finish: Finish | None


class Answer:
    """Streamed and whole replies both read through this, so their text is the same."""

    def __init__(self, ledger: Ledger, detokenizer: Detokenizer, stops: list[str]) -> None:
        self.finish: Finish | None = None
        self._ledger = ledger
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._read = 0

    @property
    def has_unread(self) -> bool:
        ledger = self._ledger
        return not self.finish and (self._read < len(ledger.output) or isinstance(ledger.end, str))

    @property
    def failure(self) -> Failure | None:
        """Why the answer breaks off, once all that came before has been read."""
        end = self._ledger.end
        return end if isinstance(end, Failure) and not (self.finish or self.has_unread) else None

    def read(self) -> list[Piece]:
        """A piece for each new token."""
        pieces: list[Piece] = []
        while self.has_unread and len(pieces) < _TOKENS_PER_READ:
            pieces.append(self._next_piece())
        return pieces

    def usage(self) -> dict[str, Any]:
        prompt = len(self._ledger.request.prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._read,
            "total_tokens": prompt + self._read,
            "prompt_tokens_details": {"cached_tokens": self._ledger.cached_tokens},
        }

    def _next_piece(self) -> Piece:
        ledger = self._ledger
        tokens = ledger.output[self._read : self._read + 1]  # none, if the end came by itself
        self._read += len(tokens)
        is_last = self._read == len(ledger.output) and isinstance(ledger.end, str)
        # A stop token ends the text, and is no part of it.
        stop_tokens = ledger.request.sampling.stop_token_ids
        text = self._detokenizer.add(tokens[0]) if tokens and tokens[0] not in stop_tokens else ""
        if is_last:
            text += self._detokenizer.rest()
        text = self._stops.add(text, armed=self._read >= ledger.request.sampling.min_tokens)
        if self._stops.found:
            self.finish = "stop"
        elif is_last:
            text += self._stops.held
            self.finish = "stop" if ledger.end == "stop" else "length"
        return Piece(text, tokens, self.finish)

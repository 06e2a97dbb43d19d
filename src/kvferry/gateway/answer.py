"""A ledger's tokens, read as text."""

from dataclasses import dataclass

from kvferry.chat.reading import Reader
from kvferry.chat.said import Said
from kvferry.ledger.ledger import Ledger
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import Finish, Logprobs
from kvferry.tokenizer.stream import Detokenizer, StopStrings

_TOKENS_PER_READ = 256
"""So that a reader that has fallen behind doesn't hold up the event loop."""


@dataclass(slots=True)
class Piece:
    """A stretch of one choice."""

    index: int
    said: Said
    tokens: list[int]
    logprobs: list[Logprobs]
    offsets: list[int]
    """Where each token's text begins."""
    finish: Finish | None = None
    has_calls: bool = False

    def add(self, more: "Piece") -> None:
        self.said.add(more.said)
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.offsets += more.offsets
        self.finish, self.has_calls = more.finish, more.has_calls


class Answer:
    """Streamed and whole replies both read through this, so their text is the same."""

    def __init__(
        self, index: int, ledger: Ledger, detokenizer: Detokenizer, stops: list[str], reader: Reader
    ) -> None:
        self.index = index
        self.ledger = ledger
        self.finish: Finish | None = None
        self.tokens_read = 0
        self.read_token_at: float | None = None
        """When the newest of them had come."""
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)
        self._reader = reader
        self._characters = 0

    @property
    def has_unread(self) -> bool:
        is_behind = self.tokens_read < len(self.ledger.output)
        return not self.finish and (is_behind or isinstance(self.ledger.end, str))

    @property
    def failure(self) -> Failure | None:
        """Why the answer breaks off, once all that came before has been read."""
        end = self.ledger.end
        return end if isinstance(end, Failure) and not (self.finish or self.has_unread) else None

    def read(self) -> list[Piece]:
        """A piece for each new token."""
        pieces: list[Piece] = []
        self.read_token_at = self.ledger.last_token_at
        while self.has_unread and len(pieces) < _TOKENS_PER_READ:
            pieces.append(self._next_piece())
        return pieces

    def _next_piece(self) -> Piece:
        ledger, sampling = self.ledger, self.ledger.request.sampling
        place = slice(self.tokens_read, self.tokens_read + 1)
        tokens = ledger.output[place]  # none, if the end came by itself
        self.tokens_read += len(tokens)
        is_last = self.tokens_read == len(ledger.output) and isinstance(ledger.end, str)
        # A stop token ends the text, and is no part of it.
        is_text = tokens and tokens[0] not in sampling.stop_token_ids
        text = self._detokenizer.add(tokens[0]) if is_text else ""
        if is_last:
            text += self._detokenizer.rest()
        offsets = [self._characters] * len(tokens)
        self._characters += len(text)
        text = self._stops.add(text, armed=self.tokens_read >= sampling.min_tokens)
        if self._stops.found:
            self.finish = "stop"
        elif is_last:
            text += self._stops.held
            self.finish = "stop" if ledger.end == "stop" else "length"
        said = self._reader.add(text, is_last=bool(self.finish))
        logprobs, has_calls = ledger.logprobs[place], self._reader.has_calls
        return Piece(self.index, said, tokens, logprobs, offsets, self.finish, has_calls)

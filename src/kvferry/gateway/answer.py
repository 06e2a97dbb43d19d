"""A ledger's tokens, read as text."""

from msgspec import Struct

from kvferry.chat.reading import Reader
from kvferry.chat.said import Said
from kvferry.ledger.hops import pair
from kvferry.ledger.ledger import Ledger
from kvferry.protocol.terms import Finish, Logprobs
from kvferry.tokenizer.stream import Detokenizer, StopStrings

_TOKENS_PER_READ = 256
"""So that a reader that has fallen behind doesn't hold up the event loop."""


class Piece(Struct, gc=False):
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
        self._stops = StopStrings(stops) if stops else None
        self._stop_tokens = ledger.request.sampling.stop_token_ids
        self._reader = reader
        self._characters = 0
        self.hops = ledger.witness.hops if ledger.witness else None
        self._writes = self.hops.writes if self.hops else None
        self.is_plain = reader.is_plain and not stops and ledger.request.sampling.logprobs is None

    def read_text(self) -> str | None:
        """A short cut for nearly all of a plain answer: one new token, which isn't the last."""
        ledger = self.ledger
        output = ledger.output
        if ledger.end or len(output) != self.tokens_read + 1 or output[-1] in self._stop_tokens:
            return None
        self.tokens_read += 1
        self.read_token_at = ledger.last_token_at
        return self._detokenizer.add(output[-1])

    def read(self, pieces: list[Piece]) -> bool:
        """Add a piece for each new token. Returns whether it left some for later."""
        ledger = self.ledger
        self.read_token_at, enough = ledger.last_token_at, self.tokens_read + _TOKENS_PER_READ
        while not self.finish and (
            self.tokens_read < len(ledger.output) or type(ledger.end) is str
        ):
            if self.tokens_read == enough:
                return True
            pieces.append(self._next_piece())
        return False

    def note_written(self, began: float, ended: float) -> None:
        if self._writes is not None:
            self._writes += pair(began - (self.read_token_at or began), ended - began)

    def _next_piece(self) -> Piece:
        ledger, start = self.ledger, self.tokens_read
        tokens = ledger.output[start : start + 1]  # none, if the end came by itself
        self.tokens_read = end = start + len(tokens)
        # A stop token ends the text, and is no part of it.
        is_text = tokens and tokens[0] not in self._stop_tokens
        text = self._detokenizer.add(tokens[0]) if is_text else ""
        if type(ledger.end) is str and end == len(ledger.output):
            self.finish = "stop" if ledger.end == "stop" else "length"
            text += self._detokenizer.rest()
        offsets = [self._characters] if tokens else []
        self._characters += len(text)
        if stops := self._stops:
            text = stops.add(text, armed=end >= ledger.request.sampling.min_tokens)
            if stops.found:
                self.finish = "stop"
            elif self.finish:
                text += stops.held
        said = self._reader.add(text, is_last=self.finish is not None)
        piece = Piece(self.index, said, tokens, ledger.logprobs[start:end], offsets, self.finish)
        if self.finish:
            piece.has_calls = self._reader.has_calls
        return piece

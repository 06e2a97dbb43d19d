"""From a request's output tokens to events: detokenizing, parsing and stop strings."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from kvferry.gateway.chat.processor import ParserFactory
from kvferry.gateway.detokenizer import Detokenizer, StopStrings
from kvferry.gateway.parsers.event_builder import StrictCall
from kvferry.gateway.parsers.events import End, Event, Reasoning, Text
from kvferry.gateway.parsers.output_parser import OutputParser
from kvferry.gateway.parsers.scanner import TOKEN
from kvferry.gateway.state.hops import pair
from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.errors import Failure
from kvferry.protocol.types import FinishReason, Logprobs

_TOKENS_PER_READ = 256
"""This keeps a reader that has fallen behind from stalling the event loop."""
_JOINED_CHARACTERS = 1024
"""An event for each token would take many times the memory of its text."""


class OutputDelta(Struct, gc=False):
    """New output of one choice."""

    index: int
    events: list[Event]
    tokens: list[int]
    logprobs: list[Logprobs]
    offsets: list[int]
    """Where each token's text begins."""
    embedding: bytes = b""

    @property
    def end(self) -> End | None:
        return last if self.events and type(last := self.events[-1]) is End else None

    def extend(self, more: "OutputDelta") -> None:
        for event in more.events:
            match self.events[-1:], event:
                case ([Text() as last], Text(text)) | ([Reasoning() as last], Reasoning(text)) if (
                    len(last.text) < _JOINED_CHARACTERS
                ):
                    last.text += text
                case _:
                    self.events.append(event)
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.offsets += more.offsets


@dataclass(frozen=True)
class OutputRules:
    parsers: ParserFactory
    stops: list[str]
    hides_reasoning: bool
    check_calls: Callable[[list[StrictCall]], "asyncio.Future[str]"]
    """Its result says why a call doesn't match its schema, or is empty."""


class OutputProcessor:
    """Streamed and whole replies both read through this, so their text is the same."""

    def __init__(
        self, index: int, state: RequestState, detokenizer: Detokenizer, rules: OutputRules
    ) -> None:
        self.index = index
        self.state = state
        self.finish: FinishReason | None = None
        self.failure: Failure | None = None
        """A failure that was found in the output. `state.end` has any other."""
        self.check: asyncio.Future[str] | None = None
        """The check of strict tool calls. The last delta is held back until it is done."""
        self.tokens_read = 0
        self.read_token_at: float | None = None
        """When the newest token that was read had arrived."""
        self._detokenizer = detokenizer
        self._rules = rules
        self._markers = rules.parsers.markers
        self._stops = StopStrings(rules.stops) if rules.stops else None
        self._stop_tokens = state.request.sampling.stop_token_ids
        self._no_text = self._stop_tokens.union(self._markers)
        self._parser: OutputParser | None = None
        self._characters = 0
        self.hops = state.tracer.hops if state.tracer else None
        self._writes = self.hops.writes if self.hops else None
        self.may_be_plain = not rules.stops and state.request.sampling.logprobs is None
        self.is_plain = False

    def read_text(self) -> str | None:
        """The fast path for plain text with one new token, not the last. Otherwise returns None."""
        state = self.state
        output = state.output
        if (
            state.end
            or not self.is_plain
            or len(output) != self.tokens_read + 1
            or output[-1] in self._no_text
        ):
            return None
        self.tokens_read += 1
        self.read_token_at = state.last_token_at
        return self._detokenizer.add(output[-1])

    def read_texts(self) -> list[str] | None:
        """Like `read_text`, for a reader that is several tokens behind."""
        state = self.state
        tokens = state.output[self.tokens_read : self.tokens_read + _TOKENS_PER_READ + 1]
        if (
            state.end
            or not self.is_plain
            or not 0 < len(tokens) <= _TOKENS_PER_READ
            or not self._no_text.isdisjoint(tokens)
        ):
            return None
        self.tokens_read += len(tokens)
        self.read_token_at = state.last_token_at
        return [text for token in tokens if (text := self._detokenizer.add(token))]

    def read(self, deltas: list[OutputDelta]) -> bool:
        """Append a delta for each new token. Returns whether tokens are left for another call."""
        state = self.state
        self.read_token_at, enough = state.last_token_at, self.tokens_read + _TOKENS_PER_READ
        if self.check and self.check.done():
            if why := self.check.result():
                self.failure = Failure("invalid_tool_call", why)
            else:
                deltas.append(self._last_delta)
            self.check = None
        while not (self.finish or self.failure) and (
            self.tokens_read < len(state.output) or type(state.end) is str
        ):
            if self.tokens_read == enough:
                return True
            self._read_token(deltas)
        return False

    def note_written(self, began: float, ended: float) -> None:
        if self._writes is not None:
            self._writes += pair(began - (self.read_token_at or began), ended - began)

    def _read_token(self, deltas: list[OutputDelta]) -> None:
        state, start = self.state, self.tokens_read
        if not (parser := self._parser):
            self._parser = parser = self._rules.parsers.make_parser(state.has_exact_tokens)
        tokens = state.output[start : start + 1]  # none, if the end came by itself
        self.tokens_read = end = start + len(tokens)
        out, text = parser.out, self._text_of(tokens[0]) if tokens else ""
        if type(state.end) is str and end == len(state.output):
            self.finish = "stop" if state.end == "stop" else "length"
            text += self._detokenizer.rest()
        offsets = [self._characters] if tokens else []
        self._characters += len(text)
        was_reasoning, events = out.is_reasoning, parser.add(text)
        is_hidden = self._rules.hides_reasoning and (was_reasoning or out.is_reasoning)
        if self.finish:
            marker = self._markers.get(tokens[0], "") if self._stop_tokens & {*tokens} else ""
            events += parser.end(is_cut=self.finish == "length", stop_marker=marker)
        self.is_plain = parser.is_plain
        if out.violation:
            self.failure = Failure("invalid_tool_call", out.violation)
            return
        if self._stops:
            events = self._apply_stop_strings(
                events, self._stops, end >= state.request.sampling.min_tokens
            )
        if self.finish:
            matched = self._stops.matched if self._stops else None
            events.append(End(self.finish, matched, out.has_whole_call))
        delta = OutputDelta(self.index, events, tokens, state.logprobs[start:end], offsets)
        delta.embedding = state.embedding
        if is_hidden:  # Its id and its log-probabilities would spell it.
            delta = OutputDelta(self.index, events, [], [], [])
        if self.finish and out.strict_calls:
            self._last_delta, self.check = delta, self._rules.check_calls(out.strict_calls)
        else:
            deltas.append(delta)

    def _text_of(self, token: int) -> str:
        if token not in self._no_text:
            return self._detokenizer.add(token)
        if token in self._stop_tokens:  # It ends the text, and is no part of it.
            return ""
        return self._detokenizer.flush() + TOKEN + self._markers[token]

    def _apply_stop_strings(
        self, events: list[Event], stops: StopStrings, is_armed: bool
    ) -> list[Event]:
        """Stop strings are for the answer's text, and not for its reasoning or its calls."""
        kept: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                text = stops.add(event.text, armed=is_armed)
                others: list[Event] = []
            else:
                text, others = stops.flush(), [event]
            kept += [Text(text), *others] if text else others
            if stops.found:
                self.finish = "stop"
                return kept
        if self.finish and (text := stops.flush()):
            kept.append(Text(text))
        return kept

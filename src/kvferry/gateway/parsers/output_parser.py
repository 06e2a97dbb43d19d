"""Splitting one choice's text into reasoning, content and tool calls, while it streams."""

import re
from abc import ABC, abstractmethod

from kvferry.gateway.parsers.config import ParserConfig, Position
from kvferry.gateway.parsers.event_builder import EventBuilder
from kvferry.gateway.parsers.events import Event
from kvferry.gateway.parsers.families import HARMONY
from kvferry.gateway.parsers.harmony import read_harmony
from kvferry.gateway.parsers.scanner import Reading, Scanner
from kvferry.gateway.parsers.tool_call_parser import read_calls

_NEWLINES = re.compile("\n*")


class OutputParser(ABC):
    def __init__(self, config: ParserConfig) -> None:
        self.out = EventBuilder(config)
        self.is_plain = False
        """Whether all further text passes as it is."""

    def add(self, text: str) -> list[Event]:
        """In `text`, `TOKEN` precedes each marker that came as its own token."""
        self._add(text)
        return self._take_events()

    def end(self, *, is_cut: bool, stop_marker: str = "") -> list[Event]:
        """`stop_marker` is the token that ended the answer, if that is a marker."""
        self._end(is_cut, stop_marker)
        self.out.end()
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events, self.out.events = self.out.events, []
        return events

    @abstractmethod
    def _add(self, text: str) -> None: ...

    @abstractmethod
    def _end(self, is_cut: bool, stop_marker: str) -> None: ...


class FormatParser(OutputParser):
    def __init__(self, config: ParserConfig, tokens: frozenset[str] = frozenset()) -> None:
        """Markers among `tokens` count only as tokens: spelt out, they are text about a marker."""
        super().__init__(config)
        self._config = config
        self._openers = config.calls.all_openers if config.calls else ()
        self._scan = scan = Scanner(tokens)
        is_harmony = config.reasoning is HARMONY
        scan.start(read_harmony(scan, config, self.out) if is_harmony else self._read_turn())

    def _add(self, text: str) -> None:
        self._scan.add(text)

    def _end(self, is_cut: bool, stop_marker: str) -> None:
        self._scan.close(is_cut=is_cut)

    def _read_turn(self) -> Reading[None]:
        scan, config, position = self._scan, self._config, self._config.position
        if config.reasoning and position in (Position.TURN_START, Position.IN_REASONING):
            self.out.is_reasoning = position is Position.IN_REASONING
            if (yield from scan.expect(config.reasoning.opener)) or self.out.is_reasoning:
                yield from self._read_reasoning()
        elif position is Position.AFTER_REASONING:
            yield from scan.run_of(_NEWLINES)
        may_be_call = position is not Position.IN_ANSWER and not config.is_json
        if may_be_call and config.calls and config.calls.may_skip_opener:
            is_announced = yield from scan.sees(self._openers)
            yield from read_calls(scan, config, self.out, is_announced=is_announced)
        yield from self._read_answer()

    def _read_answer(self) -> Reading[None]:
        scan, config, out = self._scan, self._config, self.out
        reasoning = config.reasoning
        silent = tuple(m for format in (reasoning, config.calls) if format for m in format.silent)
        again = (reasoning.opener,) if reasoning and reasoning.may_recur else ()
        markers = (*self._openers, *silent, *again)
        self.is_plain = not markers
        while found := (yield from scan.until(markers, out.text)):
            if found in self._openers and (yield from read_calls(scan, config, out)):
                continue
            yield from scan.take(found)
            if found in again:
                yield from self._read_reasoning()
            elif found not in silent:
                out.text(found)

    def _read_reasoning(self) -> Reading[None]:
        scan, format = self._scan, self._config.reasoning
        assert format
        self.out.start_reasoning()
        inside = Scanner(scan.tokens)
        inside.start(self._read_inside_reasoning(inside))
        yield from scan.until((format.closer,), inside.add)
        is_closed = yield from scan.take(format.closer)
        inside.close(is_cut=bool(is_closed) or scan.is_cut)
        self.out.end_reasoning()
        yield from scan.run_of(_NEWLINES)

    def _read_inside_reasoning(self, scan: Scanner) -> Reading[None]:
        """A call in it is only thought of, unless the model ends its turn with it."""
        while (yield from scan.until(self._openers, self.out.reasoning)):
            length, are_last = yield from scan.attempt(self._measure_calls(scan), only_looks=True)
            if length and are_last:
                yield from read_calls(scan, self._config, self.out)
                return
            self.out.reasoning((yield from scan.read(length or 1)))

    def _measure_calls(self, scan: Scanner) -> Reading[tuple[int, bool]]:
        """The length of the calls that come next, and whether the turn ends with them."""
        start = scan.position
        yield from read_calls(scan, self._config, EventBuilder(self._config))
        length = scan.position - start
        return length, (yield from scan.sees((), or_end=True)) and not scan.is_cut

"""Reading one answer."""

from dataclasses import dataclass

from kvferry.chat.calls import CallReader
from kvferry.chat.markup import CallMarkup, ReasoningMarkup
from kvferry.chat.reasoning import ReasoningReader
from kvferry.chat.said import Said


@dataclass(frozen=True)
class Expected:
    """What the answers to one request may hold besides text."""

    reasoning: ReasoningMarkup | None = None
    reasoning_is_open: bool = False
    calls: CallMarkup | None = None
    functions: frozenset[str] = frozenset()
    only_one_call: bool = False
    is_json: bool = False

    @property
    def markers(self) -> list[str]:
        reasoning = [self.reasoning.opener, self.reasoning.closer] if self.reasoning else []
        return [*reasoning, *(self.calls.markers if self.calls else ())]


class Reader:
    def __init__(self, expected: Expected) -> None:
        reasoning, calls = expected.reasoning, expected.calls
        self._reasoning = reasoning and ReasoningReader(
            reasoning, is_open=expected.reasoning_is_open
        )
        self._calls = calls and CallReader(
            calls,
            only_one=expected.only_one_call,
            unannounced=expected.functions
            if calls.may_skip_opener and not expected.is_json
            else (),
        )

    @property
    def is_plain(self) -> bool:
        """Whether all text passes as it is."""
        return not (self._reasoning or self._calls)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.has_whole_calls)

    def add(self, text: str, *, is_last: bool) -> Said:
        said = self._reasoning.add(text, is_last=is_last) if self._reasoning else Said(text)
        if self._calls:
            rest = self._calls.add(said.content, is_last=is_last)
            said.content, said.calls = rest.content, rest.calls
        return said

"""What a model says, sorted by kind."""

from dataclasses import dataclass

from msgspec import Struct


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """Only a call's first part has it."""
    arguments: str = ""


class Said(Struct, gc=False):
    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = []

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def add(self, more: "Said") -> None:
        self.content += more.content
        self.reasoning += more.reasoning
        for part in more.calls:
            self.add_call(part)

    def add_call(self, part: CallPart) -> None:
        if self.calls and self.calls[-1].index == part.index:
            self.calls[-1].arguments += part.arguments
        else:
            self.calls.append(CallPart(part.index, part.name, part.arguments))


def before_marker(text: str, marker: str) -> str:
    """The start of `text` that is sure to be no part of `marker`, whatever follows."""
    if (found := text.find(marker)) >= 0:
        return text[:found]
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return text[: next((start for start in starts if marker.startswith(text[start:])), None)]

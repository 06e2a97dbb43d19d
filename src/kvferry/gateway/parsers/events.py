"""The events of a model's output, in order. Every adapter makes its reply from these."""

from msgspec import Struct

from kvferry.protocol.types import FinishReason


class Reasoning(Struct, gc=False):
    text: str


class Text(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    index: int
    name: str
    is_custom: bool = False


class Arguments(Struct, gc=False):
    """More of a call's JSON object, or of a custom tool's input."""

    index: int
    text: str
    is_custom: bool = False


class End(Struct, gc=False):
    finish: FinishReason
    stop_string: str | None = None
    has_calls: bool = False


Event = Reasoning | Text | CallStart | Arguments | End


def text_of(events: list[Event]) -> str:
    return "".join([event.text for event in events if type(event) is Text])

"""What a client got, and how that compares with an undisturbed answer."""

from dataclasses import dataclass, field
from typing import Any, Literal

Ending = Literal["answered", "dropped", "cut off", "failed", "stuck"]
"""A request is dropped by its client, and cut off by the loss of its gateway."""


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finishes: list[str] = field(default_factory=list)
    """A list, so that a choice that finishes twice is wrong."""


@dataclass
class Received:
    id: str | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    ending: Ending = "answered"
    error: str | None = None

    @property
    def tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices.values())

    def take(self, reply: dict[str, Any]) -> None:
        """Add a whole reply, or a chunk of a stream."""
        self.id = reply["id"]
        for part in reply["choices"]:
            choice = self.choices.setdefault(part["index"], Choice())
            message = part.get("delta") or part.get("message") or {"content": part.get("text")}
            choice.tokens += part["token_ids"]
            choice.text += message.get("content") or ""
            choice.finishes += filter(None, [part["finish_reason"]])


def difference(got: Received, undisturbed: Received) -> str | None:
    """A client that left or was cut off must have had the beginning of each choice."""
    if extra := got.choices.keys() - undisturbed.choices.keys():
        return f"it has a choice {min(extra)}, and shouldn't"
    for index, expected in undisturbed.choices.items():
        choice = got.choices.get(index, Choice())
        if got.ending in ("dropped", "cut off") and not choice.finishes:
            expected = Choice(
                expected.tokens[: len(choice.tokens)], expected.text[: len(choice.text)]
            )
        if choice.tokens != expected.tokens:
            pairs = zip(choice.tokens, expected.tokens, strict=False)
            shorter = min(len(choice.tokens), len(expected.tokens))
            at = next((i for i, (one, other) in enumerate(pairs) if one != other), shorter)
            ours, theirs = choice.tokens[at : at + 3], expected.tokens[at : at + 3]
            return f"choice {index} has {ours} from token {at}, not {theirs}"
        if choice.text != expected.text:
            return f"choice {index} reads {choice.text!r}, not {expected.text!r}"
        if choice.finishes != expected.finishes:
            return f"choice {index} finishes with {choice.finishes}, not {expected.finishes}"
    return None

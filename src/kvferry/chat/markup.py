"""The markup of each family of models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallMarkup:
    opener: str
    call: str
    """With `<NAME>` and `<ARGUMENTS>` in their places."""
    before: str = ""
    between: str = ""
    after: str = ""
    other_markers: tuple[str, ...] = ()
    may_skip_opener: bool = False
    """An answer that starts with a call's JSON is that call."""
    is_one_a_turn: bool = False
    """Its chat templates refuse a message with several calls."""
    is_mistrals: bool = False
    """A name may follow the opener directly, and an id must be nine letters or digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, *self.other_markers

    def around_arguments(self, name: str) -> list[str]:
        return [part.replace("<NAME>", name) for part in self.call.split("<ARGUMENTS>")]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each is a name and its arguments."""
        written = (arguments.join(self.around_arguments(name)) for name, arguments in calls)
        return self.before + self.between.join(written) + self.after


@dataclass(frozen=True)
class ReasoningMarkup:
    opener: str
    closer: str
    may_skip_opener: bool = False

    def is_open_after(self, prompt: str) -> bool:
        """Some chat templates begin the reasoning for the model, and some end it too."""
        tail = prompt.rstrip()
        return (
            not tail.endswith(self.closer) if self.may_skip_opener else tail.endswith(self.opener)
        )


_JSON_CALL = '{"name": "<NAME>", "arguments": <ARGUMENTS>}'
_MISTRAL_MARKERS = ("[ARGS]", "[CALL_ID]")

HERMES = CallMarkup(
    "<tool_call>",
    f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    between="\n",
    other_markers=("</tool_call>",),
)
LLAMA3 = CallMarkup(
    "<|python_tag|>",
    '{"name": "<NAME>", "parameters": <ARGUMENTS>}',
    before="<|python_tag|>",
    between="; ",
    may_skip_opener=True,
    is_one_a_turn=True,
)
MISTRAL = CallMarkup(
    "[TOOL_CALLS]",
    _JSON_CALL,
    before="[TOOL_CALLS][",
    between=", ",
    after="]",
    other_markers=_MISTRAL_MARKERS,
    is_mistrals=True,
)
NEWER_MISTRAL = CallMarkup(
    "[TOOL_CALLS]",
    "[TOOL_CALLS]<NAME>[ARGS]<ARGUMENTS>",
    other_markers=_MISTRAL_MARKERS,
    is_mistrals=True,
)

REASONING = {
    "deepseek_r1": ReasoningMarkup("<think>", "</think>", may_skip_opener=True),
    "qwen3": ReasoningMarkup("<think>", "</think>"),
    "mistral": ReasoningMarkup("[THINK]", "[/THINK]"),
}


def call_markup(name: str, template: str) -> CallMarkup | None:
    """`auto` goes by the chat template, and finds none if that has a markup that we can't read."""
    if name == "mistral" or (name == "auto" and MISTRAL.opener in template):
        return NEWER_MISTRAL if "[ARGS]" in template else MISTRAL
    if name != "auto":
        return HERMES if name == "hermes" else LLAMA3
    if not knows_tools(template):
        return HERMES
    if HERMES.opener in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA3 if "<|start_header_id|>" in template else None


def knows_tools(template: str) -> bool:
    return "tools" in template

"""Finding out what a chat template does, by having it render chats whose right outcome is known."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, get_args

from kvferry.gateway.generation_request import Effort
from kvferry.gateway.parsers.families import CALLS, HERMES, REASONING
from kvferry.gateway.parsers.formats import CallFormat

Turn = dict[str, Any]

EFFORTS: tuple[str, ...] = get_args(Effort)
_USUAL_EFFORTS = ("low", "medium", "high")

PROBE_NAME, PROBE_ARGUMENTS = "probe_tool", {"probe_key": "probe_value"}
_ID = "probe0000"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_TOOL = {"name": PROBE_NAME, "description": "probe_description", "parameters": _PARAMETERS}
_USER = {"role": "user", "content": "probe_question"}
_REPLY = {"role": "assistant", "content": "probe_answer"}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _ID, "name": PROBE_NAME}
_SYSTEM = {"role": "system", "content": "probe_rule"}


class Render(Protocol):
    def __call__(self, turns: list[Turn], **options: Any) -> str:
        """Returns an empty string if the template refuses the chat."""


@dataclass(frozen=True)
class TemplateTraits:
    """What a template does with the parts of a chat, where templates differ."""

    lists_tools: bool
    needs_whole_tools: bool
    """It fails on a tool that has no description or no parameters."""
    wants_text_defaults: bool
    """It fails on a default that is no string, where a parameter lists its choices."""
    writes_calls: bool
    wants_json_text: bool
    """It wants a call's arguments as JSON text, where most want an object."""
    one_call_a_turn: bool
    takes_text_and_reasoning: bool
    """It accepts both in a turn that has calls."""
    takes_system: bool
    keeps_system_after_result: bool
    """Mistral NeMo's writes the system prompt only if the user spoke last."""
    takes_second_system: bool
    takes_later_system: bool
    takes_second_user: bool
    takes_user_after_result: bool
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that it knows."""


class TemplateProbe:
    def __init__(self, source: str, render: Render) -> None:
        self._source = source
        self._render = render
        self._opening = self._with_tools([_USER], add_generation_prompt=True)
        tried = {
            as_text: self._with_tools([_USER, _call_turn(as_text)]) for as_text in (False, True)
        }
        # A template that wants text may fail on an object, or print it as Python would.
        self._is_text = _shows_call(tried[True]) and not _shows_call(tried[False])
        self._with_call = tried[self._is_text]
        self.text = "\n".join([source, self._opening, self._with_call])
        """Every marker that the template can write should be in here."""

    @property
    def written_call(self) -> str:
        """A turn with one call, as the model would go on from the prompt. It may be empty."""
        is_same_start = self._with_call.startswith(self._opening)
        return self._with_call.removeprefix(self._opening) if is_same_start else ""

    def traits(self) -> TemplateTraits:
        render, call = self._render, _call_turn(self._is_text)
        bare_tool = {"type": "function", "function": {"name": PROBE_NAME}}
        two_calls = call | {"tool_calls": call["tool_calls"] * 2}
        both = call | {"content": "probe_answer", "reasoning_content": "probe_thought"}
        level = {"type": "integer", "description": "A.", "enum": [1], "default": 1}
        choice = {"type": "object", "properties": {"level": level}}
        choosing_tool = {"type": "function", "function": _TOOL | {"parameters": choice}}
        writes_calls, has_system = "probe_value" in self._with_call, render([_SYSTEM, _USER])
        takes_second_user = bool(render([_USER, _USER])) or not render([_USER])
        return TemplateTraits(
            lists_tools="probe_description" in self._opening,
            needs_whole_tools=not render([_USER], tools=[bare_tool]),
            wants_text_defaults=not render([_USER], tools=[choosing_tool]),
            writes_calls=writes_calls,
            wants_json_text=self._is_text,
            one_call_a_turn=writes_calls
            and self._with_tools([_USER, two_calls]).count("probe_value") < 2,
            takes_text_and_reasoning=bool(self._with_tools([_USER, both])),
            takes_system=bool(has_system) or not render([_USER]),
            keeps_system_after_result=not (has_system and writes_calls)
            or _SYSTEM["content"]
            in (self._with_tools([_SYSTEM, _USER, call, _RESULT]) or has_system),
            takes_second_system=not has_system or self._keeps([_SYSTEM, _SYSTEM, _USER]),
            takes_later_system=not has_system
            or self._keeps([_SYSTEM, _USER, _REPLY, _SYSTEM, _USER]),
            takes_second_user=takes_second_user,
            takes_user_after_result=bool(self._with_tools([_USER, call, _RESULT, _USER]))
            if writes_calls
            else takes_second_user,
            efforts=self._efforts(),
        )

    def call_format(self, name: str | None = None) -> tuple[str, CallFormat] | None:
        """Find the format that writes a call as the template does, if possible space for space."""
        named = [(n, one) for n, formats in CALLS.items() for one in formats if name in (n, None)]
        likely = [(n, one) for n, one in named if one.sign in self.text]
        for simplify in (str, _without_space):
            for candidate in likely:
                if self._writes(candidate[1], simplify):
                    return candidate
        if name:
            return named[0]
        if "probe_value" in self._with_call:
            return None
        # Some show the model how to call, but write no earlier call.
        for candidate in named:
            format = candidate[1]
            needed = (*format.openers, format.closer, '"arguments"' * format.is_json_object)
            if format.closer and not format.arguments and all(t in self._source for t in needed):
                return candidate
        return None if "tools" in self._source else ("hermes", HERMES)

    def reasoning_format(self, has_token: Callable[[str], bool]) -> str | None:
        """A template need not mention it, if the model opens its reasoning by itself."""
        for is_known in (self.text.__contains__, has_token):
            for name, format in REASONING.items():
                if is_known(format.opener) or is_known(format.closer):
                    return name
        return None

    def _writes(self, format: CallFormat, simplify: Callable[[str], str]) -> bool:
        start = format.write_start(PROBE_NAME, PROBE_ARGUMENTS, "\0")
        before = "" if format.may_skip_opener and format.is_json_object else format.before
        pattern = re.escape(simplify(before + start)).replace("\0", r"\w+")
        return bool(re.search(pattern, simplify(self._with_call)))

    def _with_tools(self, turns: list[Turn], **options: Any) -> str:
        return self._render(turns, tools=[{"type": "function", "function": _TOOL}], **options)

    def _keeps(self, turns: list[Turn]) -> bool:
        return self._render(turns).count("probe_rule") >= 2

    def _efforts(self) -> tuple[str, ...]:
        named = [effort for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", self._source)]
        return tuple(
            effort
            for effort in (named if len(set(named) - {"none"}) > 1 else {*named, *_USUAL_EFFORTS})
            if self._render([_USER], variables=effort_variables(effort, EFFORTS))
        )


def thinking_switches(thinks: bool) -> dict[str, Any]:
    return {"enable_thinking": thinks, "thinking": thinks}


def effort_variables(effort: str, known: tuple[str, ...]) -> dict[str, Any]:
    """Give a template the nearest effort that it knows, under each name that templates use."""
    thinks = effort != "none"
    switches = thinking_switches(thinks)
    levels = [EFFORTS.index(level) for level in known if level != "none" or not thinks]
    if not levels:
        return switches
    nearest = EFFORTS[min(levels, key=lambda level: (abs(level - EFFORTS.index(effort)), -level))]
    return switches | {"reasoning_effort": nearest, "thinking_effort": nearest}


def _call_turn(as_text: bool) -> Turn:
    arguments = json.dumps(PROBE_ARGUMENTS) if as_text else PROBE_ARGUMENTS
    call = {"id": _ID, "type": "function", "function": {"name": PROBE_NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _shows_call(rendered: str) -> bool:
    return "probe_value" in rendered and str(PROBE_ARGUMENTS) not in rendered


def _without_space(text: str) -> str:
    return "".join(text.split())

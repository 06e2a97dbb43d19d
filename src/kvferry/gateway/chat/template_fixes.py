"""Rewriting a chat so that its template loses none of it, and refuses none."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import groupby
from typing import Any

from kvferry.gateway.chat.template_probe import TemplateTraits, Turn
from kvferry.gateway.parsers.formats import CallFormat, as_text

_MISTRAL_ID_LENGTH = 9
_TOOLS_PROMPT = """\
You can call these functions:
{functions}

To call one, write this, with its name and its arguments as a JSON object:
{example}"""


def fit_to_template(
    turns: list[Turn], tools: list[Any], traits: TemplateTraits, format: CallFormat | None
) -> tuple[list[Turn], list[Any]]:
    if not (traits.takes_system and traits.takes_later_system):
        turns = _with_late_systems_joined(turns)
    turns = _with_systems_merged(turns, traits)
    turns = _with_roles_alternating(turns, traits)
    if format and tools and not traits.lists_tools:
        turns, tools = _with_tools_listed(turns, tools, format), []
    loses_system = turns[-1]["role"] == "tool" and not traits.keeps_system_after_result
    if loses_system or not traits.takes_system:
        turns = _with_systems_as_user(turns)
    if traits.wants_text_defaults:
        tools = [tool | {"function": _with_text_defaults(tool["function"])} for tool in tools]
    if traits.needs_whole_tools:
        tools = [tool | {"function": _whole(tool["function"])} for tool in tools]
    if format and not traits.writes_calls:
        return list(_with_calls_as_text(turns, format)), tools
    if format and format.ids:
        turns = list(_with_own_ids(turns, format))
    turns = [_fit_calls(turn, traits, format) for turn in turns]
    return list(_call_by_call(turns)) if traits.one_call_a_turn else turns, tools


def _with_late_systems_joined(turns: list[Turn]) -> list[Turn]:
    """Join each system message that follows a reply to the user's or tool's message beside it.

    At the top of the prompt, it would spoil the cached prefix of the whole conversation.
    """
    first = next((i for i, turn in enumerate(turns) if turn["role"] == "assistant"), len(turns))
    joined = turns[:first]
    for _, between_replies in groupby(turns[first:], lambda turn: turn["role"] == "assistant"):
        hosts: list[Turn] = []
        texts: list[list[str]] = [[]]
        for turn in between_replies:
            if turn["role"] != "system":
                texts += [[]] if hosts else []
                hosts.append(turn)
            texts[-1].append(turn["content"])
        for host, own in zip(hosts or [{"role": "user"}], texts, strict=True):
            joined.append(host | {"content": "\n\n".join(own)})
    return joined


def _with_systems_merged(turns: list[Turn], traits: TemplateTraits) -> list[Turn]:
    """Merge the system messages that the template can't take into the first one."""
    leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    rest = turns[leading:]
    later = [] if traits.takes_later_system else [t for t in rest if t["role"] == "system"]
    if not later and (leading < 2 or traits.takes_second_system):
        return turns
    content = "\n\n".join(turn["content"] for turn in (*turns[:leading], *later))
    others = [turn for turn in rest if not later or turn["role"] != "system"]
    return [{"role": "system", "content": content}, *others]


def _with_roles_alternating(turns: list[Turn], traits: TemplateTraits) -> list[Turn]:
    """Join a user's message to the one before it, if the template refuses it there."""
    takes_after = {"user": traits.takes_second_user, "tool": traits.takes_user_after_result}
    if all(takes_after.values()):
        return turns
    runs: list[list[Turn]] = []
    for turn in turns:
        if turn["role"] == "user" and runs and not takes_after.get(runs[-1][0]["role"], True):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)} for run in runs]


def _with_systems_as_user(turns: list[Turn]) -> list[Turn]:
    """Put the system messages at the start of the first user message."""
    rules = [turn["content"] for turn in turns if turn["role"] == "system"]
    if not rules:
        return turns
    rest = [turn for turn in turns if turn["role"] != "system"]
    first = rest.pop(0) if rest and rest[0]["role"] == "user" else {"role": "user", "content": ""}
    return [first | {"content": "\n\n".join(filter(None, (*rules, first["content"])))}, *rest]


def _with_tools_listed(turns: list[Turn], tools: list[Any], format: CallFormat) -> list[Turn]:
    listed = "\n".join(as_text(tool["function"]) for tool in tools)
    example = format.write([("NAME", {"KEY": "VALUE"} if format.arguments else "{...}")])
    prompt = _TOOLS_PROMPT.format(functions=listed, example=example)
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{prompt}"}, *turns[1:]]
    return [{"role": "system", "content": prompt}, *turns]


def _whole(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _with_text_defaults(function: dict[str, Any]) -> dict[str, Any]:
    def fit(one: Any) -> Any:
        has_choices = isinstance(one, dict) and (one.get("enum") or one.get("oneOf"))
        return (
            one | {"default": as_text(one["default"])} if has_choices and "default" in one else one
        )

    parameters = function.get("parameters", {})
    if not isinstance(properties := parameters.get("properties"), dict):
        return function
    fitted = {name: fit(one) for name, one in properties.items()}
    return function | {"parameters": parameters | {"properties": fitted}}


def _with_calls_as_text(turns: list[Turn], format: CallFormat) -> Iterator[Turn]:
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:  # They make one turn, as some templates insist that roles alternate.
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for turn in group:
            if functions := [call["function"] for call in turn.get("tool_calls", ())]:
                calls = format.write([(one["name"], one["arguments"]) for one in functions])
                yield {"role": turn["role"], "content": f"{turn['content']}\n{calls}".lstrip()}
            else:
                yield turn


def _with_own_ids(turns: list[Turn], format: CallFormat) -> Iterator[Turn]:
    """Clients send back the ids that we gave them, or those of another model."""
    ids: dict[str, str] = {}
    count = 0
    for turn in turns:
        calls = []
        for call in turn.get("tool_calls", ()):
            is_kimi = format.ids == "kimi"
            own = f"functions.{call['function']['name']}:{count}" if is_kimi else _short(call["id"])
            ids[call["id"]], count = own, count + 1
            calls.append(call | {"id": own})
        if calls:
            yield turn | {"tool_calls": calls}
        elif turn["role"] == "tool":
            given = turn.get("tool_call_id", "")  # OpenAI's older API has no ids.
            yield turn | {"tool_call_id": ids.get(given) or _short(given)}
        else:
            yield turn


def _short(id: str) -> str:
    is_short = len(id) == _MISTRAL_ID_LENGTH and id.isalnum()
    return id if is_short else sha256(id.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]


def _fit_calls(turn: Turn, traits: TemplateTraits, format: CallFormat | None) -> Turn:
    if "tool_calls" not in turn:
        return turn
    turn = turn | {"tool_calls": [_fit_call(call, traits, format) for call in turn["tool_calls"]]}
    if turn["content"] and "reasoning" in turn and not traits.takes_text_and_reasoning:
        both = f"{turn['reasoning']}\n\n{turn['content']}"
        turn |= {"content": "", "reasoning": both, "reasoning_content": both}
    return turn


def _fit_call(
    call: dict[str, Any], traits: TemplateTraits, format: CallFormat | None
) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if traits.wants_json_text:
        arguments = as_text(arguments)
    elif not isinstance(arguments, dict) and (not format or format.arguments):
        arguments = {"arguments": arguments}  # It was cut short, and the template needs pairs.
    return call | {"function": call["function"] | {"arguments": arguments}}


def _call_by_call(turns: list[Turn]) -> Iterator[Turn]:
    """Each result follows its own call, since such templates take it for the last call's."""
    position = 0
    while position < len(turns):
        turn, position = turns[position], position + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str | None, list[Turn]] = {}
        while position < len(turns) and turns[position]["role"] == "tool":
            results.setdefault(turns[position].get("tool_call_id"), []).append(turns[position])
            position += 1
        for same_id in results.values():
            same_id.reverse()
        for number, call in enumerate(calls):
            yield ({"role": turn["role"], "content": ""} if number else turn) | {
                "tool_calls": [call]
            }
            if own := results.get(call["id"]) or results.get(None):
                yield own.pop()
        yield from (result for rest in results.values() for result in reversed(rest))

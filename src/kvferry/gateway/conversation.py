"""From a chat's messages and tools to its prompt, and to what its answers may be."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec

from kvferry.chat.grammar import Schema, make_grammar
from kvferry.chat.markup import REASONING, CallMarkup, call_markup, knows_tools
from kvferry.chat.reading import Expected
from kvferry.gateway.bodies import Body, ChatBody, ChatMessage, Function, NamedChoice, Part
from kvferry.gateway.content import check_structure
from kvferry.gateway.errors import ApiError
from kvferry.gateway.schemas import Trial
from kvferry.models.settings import ModelSettings
from kvferry.tokenizer.tokenizer import ChatTemplateError, Tokenizer

Turn = dict[str, Any]

_MISTRAL_ID_LENGTH = 9
_SIGNATURE_KEYWORDS = {"$defs", "$schema", "description", "properties", "required", "title", "type"}
_TOOLS_PROMPT = """\
You can call these functions:
{functions}

To call one, write this, with its name and its arguments as a JSON object:
{example}"""


@dataclass(frozen=True)
class Rendered:
    prompt: str
    expected: Expected
    grammar: str | None


class Conversations:
    def __init__(self, tokenizer: Tokenizer, settings: ModelSettings) -> None:
        self._tokenizer = tokenizer
        self._knows_tools = knows_tools(template := tokenizer.template_for_tools)
        self._calls = call_markup(settings.tool_call_parser, template)
        self._reasoning = REASONING.get(settings.reasoning_parser or "")

    def render(self, body: ChatBody, trial: Trial) -> Rendered:
        functions = _callable_functions(body)
        if functions and not self._calls:
            message = (
                "This model's chat template has tool calls in a form that this server doesn't "
                "know. Leave tools out, or serve it with --tool-call-parser."
            )
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        prompt, answer = self._prompt(body), answer_schema(body, trial)
        expected = Expected(
            self._reasoning,
            bool(self._reasoning and self._reasoning.is_open_after(prompt)),
            self._calls if functions else None,
            frozenset(function.name for function in functions),
            only_one_call=not body.parallel_tool_calls or isinstance(body.tool_choice, NamedChoice),
            is_json=answer is not None,
        )
        if not body.has_grammar:
            return Rendered(prompt, expected, None)
        if body.continues:
            param = "continue_final_message" if body.continue_final_message else "prefix"
            message = f"{param} can't go with response_format or a forced tool call."
            raise ApiError(400, message, param=param)
        schemas = {function.name: _arguments_schema(function, trial) for function in functions}
        tokens = self._tokenizer.added_tokens(expected.markers)
        grammar = make_grammar(expected, None if body.must_call else answer, schemas, tokens)
        return Rendered(prompt, expected, grammar)

    def _prompt(self, body: ChatBody) -> str:
        called = (call.function.arguments for message in body.messages for call in message.calls)
        check_structure(
            "The JSON in tool calls", (a.encode() for a in called if isinstance(a, str))
        )
        turns = [self._turn(message) for message in body.messages]
        tools = msgspec.to_builtins(body.tools)
        if self._calls and not self._knows_tools:
            turns, tools = _in_plain_text(turns, tools, self._calls), []
        elif self._calls and self._calls.is_one_a_turn:
            turns = [one for turn in turns for one in _call_by_call(turn)]
        try:
            return self._tokenizer.render_chat(
                turns,
                body.chat_template_kwargs,
                tools=tools or None,
                add_generation_prompt=body.add_generation_prompt and not body.continues,
                continue_final_message=body.continues,
            )
        except ChatTemplateError as error:
            raise ApiError(400, str(error), param="messages") from None

    def _turn(self, message: ChatMessage) -> Turn:
        """A message as chat templates expect it."""
        role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
        reasoning = message.reasoning or message.reasoning_content
        calls = [
            {
                "id": self._call_id(call.id or ""),
                "type": "function",
                "function": {"name": call.function.name, "arguments": call.function.parsed()},
            }
            for call in message.calls
        ]
        optional = {
            "name": message.name,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        return {"role": role, "content": _text(message)} | {k: v for k, v in optional.items() if v}

    def _call_id(self, given: str) -> str:
        """A conversation may have begun with another model, whose ids Mistral's would refuse."""
        is_short = len(given) == _MISTRAL_ID_LENGTH and given.isalnum()
        if self._calls and self._calls.is_mistrals and not is_short:
            return sha256(given.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
        return given


def answer_schema(body: Body, trial: Trial) -> Schema | None:
    format = body.response_format
    if not format or format.type == "text":
        return None
    if format.type == "json_object":
        return {"type": "object"}
    if not format.json_schema or format.json_schema.schema is None:
        message = "A response_format of the type json_schema needs json_schema.schema."
        raise ApiError(400, message, param="response_format")
    schema = format.json_schema.schema
    return _usable(schema, trial, "The schema in response_format", "response_format")


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise ApiError(400, "Two of the tools have the same name.", param="tools")
    match body.tool_choice:
        case "none":
            return []
        case "required" if not functions:
            raise ApiError(400, "tool_choice is required, but there are no tools.", param="tools")
        case NamedChoice(function=chosen):
            if chosen.name not in functions:
                message = f"tool_choice names {chosen.name}, which isn't among the tools."
                raise ApiError(400, message, param="tool_choice")
            return [functions[chosen.name]]
    return list(functions.values())


def _arguments_schema(function: Function, trial: Trial) -> Schema:
    schema = (function.parameters or {"properties": {}}) | {"type": "object"}
    if _is_signature(schema):
        schema["additionalProperties"] = False
    return _usable(schema, trial, f"The parameters of the tool {function.name}", "tools")


def _is_signature(schema: Schema) -> bool:
    """Whether it only lists arguments. JSON Schema then allows others, but no function does."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _SIGNATURE_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
    )


def _usable(schema: Schema, trial: Trial, what: str, param: str) -> Schema:
    if why := trial.why_unusable(schema):
        raise ApiError(400, f"{what} can't be enforced: {why}", param=param)
    return schema


def _text(message: ChatMessage) -> str:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", param="messages")
    if not isinstance(content, list):
        return content or ""
    parts = [Part("text", part) if isinstance(part, str) else part for part in content]
    for part in parts:
        if part.type != "text" or part.text is None:
            why = f"Content parts must be text with a `text` field; one is {part.type!r}."
            raise ApiError(400, why, param="messages")
    return "\n".join(part.text or "" for part in parts)


def _call_by_call(turn: Turn) -> list[Turn]:
    return [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]


def _in_plain_text(turns: list[Turn], tools: list[Any], markup: CallMarkup) -> list[Turn]:
    """For a template that would drop tools and calls without a word."""
    plain: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            if before and before["role"] == "tool":  # Some templates insist that roles alternate.
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        elif functions := [call["function"] for call in turn.get("tool_calls", ())]:
            calls = markup.write([(f["name"], _json(f["arguments"])) for f in functions])
            plain.append({"role": turn["role"], "content": f"{turn['content']}\n{calls}".lstrip()})
        else:
            plain.append(turn)
    if tools:
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        prompt = _TOOLS_PROMPT.format(functions=listed, example=markup.write([("NAME", "{...}")]))
        if plain[0]["role"] == "system":
            prompt = f"{plain.pop(0)['content']}\n\n{prompt}"
        plain.insert(0, {"role": "system", "content": prompt})
    return plain


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

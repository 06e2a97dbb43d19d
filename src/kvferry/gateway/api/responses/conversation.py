"""From input items to a chat's messages. An item's id and status never reach the prompt."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from kvferry.gateway.api.responses.items import type_of
from kvferry.gateway.api.responses.reasoning import ReasoningOptions, decode_reasoning
from kvferry.gateway.api.responses.tools import (
    OfferedTool,
    ToolList,
    offered_tools,
    parse_at,
    qualified_name,
    with_namespaces,
)
from kvferry.gateway.generation_request import (
    CalledCustom,
    CalledFunction,
    ChatMessage,
    Effort,
    Json,
    Part,
    ToolCall,
)
from kvferry.gateway.http.errors import ApiError

_TEXT_PARTS = ("input_text", "output_text", "text")
_BUILT_IN_CALLS = {
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
"""Calls to tools that are built into clients, each with the field of its arguments."""
_BUILT_IN_OUTPUTS = {f"{call}_output" for call in _BUILT_IN_CALLS}
_HOSTED_ITEMS = {
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
}
"""Records of what another server did by itself. What came of it is in the message that follows."""


class InputMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class InputReasoning(Struct):
    content: list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        return (
            "".join(part.text or "" for part in self.content or ())
            or decode_reasoning(self.encrypted_content)
            or "\n\n".join(part.text or "" for part in self.summary or ())
        )


class InputFunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class InputCustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class InputCallOutput(Struct):
    output: str | list[Part]
    call_id: str | None = None


class InputTools(Struct):
    tools: ToolList


class AgentMessage(Struct):
    """What one of Codex's agents has sent to another."""

    content: list[Part]


class ConfigurationUpdate(Struct):
    reasoning: ReasoningOptions | None = None
    text: Json | None = None
    tools: Json | None = None


class _AssistantTurn(Struct):
    """The reasoning, text and calls that the model wrote in one turn become one message again."""

    thoughts: list[str] = []
    texts: list[str] = []
    calls: list[ToolCall] = []

    def message(self) -> ChatMessage:
        text, reasoning = "".join(self.texts), "\n".join(self.thoughts)
        return ChatMessage("assistant", text, tool_calls=self.calls, reasoning=reasoning)


class Transcript:
    def __init__(self, instructions: str | None) -> None:
        self._turns: list[ChatMessage | _AssistantTurn] = []
        if instructions:
            self._turns.append(ChatMessage("system", instructions))
        self.tools: list[OfferedTool] = []
        """Those that items have added to the request's own."""
        self.effort: Effort | None = None
        """The last that an item has set in the place of the request's own."""

    def extend(self, items: Sequence[Json], path: str) -> None:
        for index, item in enumerate(items):
            self._add(item, f"{path}[{index}]")

    def messages(self) -> list[ChatMessage]:
        return [one if isinstance(one, ChatMessage) else one.message() for one in self._turns]

    def _add(self, item: Json, path: str) -> None:
        match kind := type_of(item):
            case "message":
                self._add_message(parse_at(path, item, InputMessage), path)
            case "reasoning":
                if text := parse_at(path, item, InputReasoning).text:
                    self._assistant_turn().thoughts.append(text)
            case "function_call":
                call = parse_at(path, item, InputFunctionCall)
                function = CalledFunction(qualified_name(call.namespace, call.name), call.arguments)
                self._add_call(ToolCall(function, id=call.call_id))
            case "custom_tool_call":
                use = parse_at(path, item, InputCustomCall)
                custom = CalledCustom(qualified_name(use.namespace, use.name), use.input)
                self._add_call(ToolCall(custom=custom, id=use.call_id))
            case "function_call_output" | "custom_tool_call_output":
                result = parse_at(path, item, InputCallOutput)
                self._add_result(result.call_id, result.output)
            case "agent_message":
                parts = parse_at(path, item, AgentMessage).content
                self._turns.append(ChatMessage("user", _text_of(parts, path)))
            case "configuration_update":
                self._update(parse_at(path, item, ConfigurationUpdate), path)
            case "additional_tools":
                self._add_tools(item, path)
            case "tool_search_output":
                found = with_namespaces(self._add_tools(item, path))
                names = [qualified_name(namespace, tool.name) for namespace, tool in found]
                self._add_result(_call_id(item), _as_text(names))
            case _ if kind in _BUILT_IN_CALLS:
                arguments = _as_text(item.get(_BUILT_IN_CALLS[kind]) or {})
                function = CalledFunction(kind.removesuffix("_call"), arguments)
                self._add_call(ToolCall(function, id=_call_id(item)))
            case "computer_call_output":
                self._add_result(_call_id(item), [Part("image_url")])
            case _ if kind in _BUILT_IN_OUTPUTS:
                output = item.get("output") or item.get("status") or ""
                self._add_result(_call_id(item), _as_text(output))
            case _ if kind not in _HOSTED_ITEMS:
                message = f"{path} has the type {kind!r}, which this server can't read."
                raise ApiError(400, message, param=f"{path}.type", code="unsupported_parameter")

    def _add_message(self, message: InputMessage, path: str) -> None:
        text = _text_of(message.content, path)
        if message.role == "assistant":
            self._assistant_turn().texts.append(text)
        else:
            self._turns.append(ChatMessage(message.role, text))

    def _add_call(self, call: ToolCall) -> None:
        self._assistant_turn(is_call=True).calls.append(call)

    def _add_result(self, call_id: str | None, output: str | list[Part]) -> None:
        content = output if isinstance(output, str) else [_chat_part(part) for part in output]
        self._turns.append(ChatMessage("tool", content, tool_call_id=call_id))

    def _add_tools(self, item: Json, path: str) -> list[OfferedTool]:
        tools = offered_tools(parse_at(path, item, InputTools).tools, f"{path}.tools")
        self.tools += tools
        return tools

    def _update(self, update: ConfigurationUpdate, path: str) -> None:
        if update.text or update.tools:
            message = f"{path} can update only the reasoning. Put text and tools in the request."
            raise ApiError(400, message, param=path, code="unsupported_parameter")
        if update.reasoning:
            self.effort = update.reasoning.effort

    def _assistant_turn(self, *, is_call: bool = False) -> _AssistantTurn:
        """Text ends a turn unless a call follows it, and calls wait for their results."""
        last = self._turns[-1] if self._turns else None
        if isinstance(last, _AssistantTurn) and (is_call or last.calls or not last.texts):
            return last
        self._turns.append(turn := _AssistantTurn())
        return turn


def _text_of(content: str | list[Part], path: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        text = part.text if part.type in _TEXT_PARTS else part.refusal
        if text is None:
            place = f"{path}.content[{index}]"
            message = f"This server reads only text, and {place} is {part.type!r} without any."
            raise ApiError(400, message, param=place)
        texts.append(text)
    return "\n".join(texts)


def _chat_part(part: Part) -> Part | str:
    """The prompt has a note in the place of an image or a file."""
    if part.type in _TEXT_PARTS:
        return Part("text", part.text)
    return Part("image_url" if part.type == "input_image" else "file")


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()

"""A request's tools: what the template is shown, and which of them the model may call."""

from typing import Any

import msgspec
from msgspec.structs import replace

from kvferry.gateway.generation_request import (
    AllowedTools,
    ChatRequest,
    Custom,
    Function,
    FunctionTool,
    Tool,
)
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.parsers.schema import Schema

CUSTOM_ARGUMENT = "input"


def as_function(tool: Tool) -> Function:
    """Models know only functions. So a custom tool is one whose only argument is its input."""
    if isinstance(tool, FunctionTool):
        return tool.function
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: _input_schema(tool.custom)},
        "required": [CUSTOM_ARGUMENT],
    }
    return Function(tool.name, tool.custom.description, parameters, tool.is_strict or None)


def _input_schema(custom: Custom) -> Schema:
    if not (grammar := custom.format and custom.format.grammar):
        return {"type": "string"}
    if grammar.syntax == "regex":
        return {"type": "string", "pattern": f"^(?:{grammar.definition})$"}
    description = f"It must match this Lark grammar:\n{grammar.definition}"
    return {"type": "string", "description": description}


def for_template(request: ChatRequest) -> list[dict[str, Any]]:
    """Some clients spell out `strict: false`, and their prompts must equal those of the others."""
    functions = map(as_function, request.tools)
    return [msgspec.to_builtins(replace(one, strict=one.strict or None)) for one in functions]


def callable_tools(request: ChatRequest) -> list[Tool]:
    tools = {tool.name: tool for tool in request.tools}
    if len(tools) < len(request.tools):
        raise ApiError(400, "Two of the tools have the same name.", param="tools")
    match choice := request.tool_choice:
        case "none":
            return []
        case str():
            chosen = request.tools
        case AllowedTools():
            chosen = choice.allowed_tools.tools
        case _:
            chosen = [choice]
    names = dict.fromkeys(tool.name for tool in chosen)
    if unknown := [name for name in names if name not in tools]:
        message = f"tool_choice names {unknown[0]}, which isn't among the tools."
        raise ApiError(400, message, param="tool_choice")
    if request.must_call and not names:
        raise ApiError(400, "tool_choice is required, but there are no tools.", param="tools")
    return [tools[name] for name in names]

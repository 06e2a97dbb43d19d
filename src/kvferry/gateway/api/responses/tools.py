"""The tools of a Responses request, and the chat's tools that they become."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import Annotated, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from kvferry.gateway.generation_request import (
    Allowed,
    AllowedTools,
    Custom,
    CustomFormat,
    CustomGrammar,
    CustomTool,
    Function,
    FunctionTool,
    Json,
    Tool,
    ToolName,
)
from kvferry.gateway.http.body_reader import parse
from kvferry.gateway.http.errors import ApiError

T = TypeVar("T")

_MOST_TOOLS = 512
ToolList = Annotated[list[Json], Meta(max_length=_MOST_TOOLS)]
ToolMode = Literal["none", "auto", "required"]


class OfferedFunction(Struct, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FreeTextFormat(Struct, tag="text"):
    pass


class GrammarFormat(CustomGrammar, tag="grammar"):
    pass


class OfferedCustom(Struct, tag="custom", omit_defaults=True):
    name: ToolName
    description: str | None = None
    format: FreeTextFormat | GrammarFormat | None = None


class OfferedNamespace(Struct, tag="namespace"):
    name: ToolName
    tools: list[OfferedFunction | OfferedCustom]
    description: str = ""


class OfferedSearch(Struct, tag="tool_search"):
    """The client's search for the tools that it holds back. To the model it is a function."""

    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None

    @property
    def name(self) -> str:
        return "tool_search"


CallableTool = OfferedFunction | OfferedCustom | OfferedSearch
OfferedTool = CallableTool | OfferedNamespace
_OFFERED_TYPES: dict[str, type[OfferedTool]] = {
    "function": OfferedFunction,
    "custom": OfferedCustom,
    "namespace": OfferedNamespace,
}


class ToolReference(Struct):
    type: str
    name: str | UnsetType = UNSET
    namespace: str | UnsetType = UNSET


class ChosenTool(ToolReference):
    """One tool, or with the type `allowed_tools` several."""

    mode: Literal["auto", "required"] | UnsetType = UNSET
    tools: Annotated[list[ToolReference], Meta(max_length=_MOST_TOOLS)] | UnsetType = UNSET


def parse_at(path: str, content: Json, shape: type[T]) -> T:
    """Parse a part of a body, so that an error names its place in the whole."""
    try:
        return parse(content, shape)
    except ApiError as error:
        param = f"{path}.{error.param}" if error.param else path
        raise ApiError(400, f"In {path}: {error}", param=param) from None


def offered_tools(tools: Sequence[Json], path: str) -> list[OfferedTool]:
    """Any other type of tool is built into OpenAI's service or its models, and is left out."""
    offered: list[OfferedTool] = []
    for index, tool in enumerate(tools):
        place = f"{path}[{index}]"
        if not isinstance(kind := tool.get("type"), str):
            raise ApiError(400, f"{place} needs a type, such as function.", param=f"{place}.type")
        if shape := _OFFERED_TYPES.get(kind):
            offered.append(parse_at(place, tool, shape))
        elif kind == "tool_search" and tool.get("execution") == "client":
            offered.append(parse_at(place, tool, OfferedSearch))
    return offered


def qualified_name(namespace: str | None, name: str) -> str:
    """Models know no namespaces, so they see a tool's namespace as a part of its name."""
    return f"{namespace}__{name}" if namespace else name


def with_namespaces(
    tools: Iterable[OfferedTool],
) -> Iterator[tuple[str | None, CallableTool]]:
    for tool in tools:
        if isinstance(tool, OfferedNamespace):
            yield from ((tool.name, member) for member in tool.tools)
        else:
            yield None, tool


def chat_tools(own: Sequence[OfferedTool], added: Iterable[OfferedTool]) -> list[Tool]:
    """Items may add a tool again and again, so only the request's own must have distinct names."""
    converted = list(starmap(_chat_tool, with_namespaces(own)))
    names = {tool.name for tool in converted}
    more = starmap(_chat_tool, with_namespaces(added))
    converted += {tool.name: tool for tool in more if tool.name not in names}.values()
    if len(converted) > _MOST_TOOLS:
        raise ApiError(400, f"There are over {_MOST_TOOLS} tools.", param="tools")
    return converted


def chat_tool_choice(choice: ToolMode | ChosenTool) -> ToolMode | Tool | AllowedTools:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return _chosen(choice)
    if choice.mode is UNSET or choice.tools is UNSET:
        message = "A tool_choice of the type allowed_tools needs mode and tools."
        raise ApiError(400, message, param="tool_choice")
    usable = [tool for tool in choice.tools if tool.type in ("function", "custom")]
    forced = choice.tools if choice.mode == "required" else []
    return AllowedTools(Allowed(choice.mode, [_chosen(tool) for tool in usable or forced]))


def _chat_tool(namespace: str | None, tool: CallableTool) -> Tool:
    name = qualified_name(namespace, tool.name)
    if isinstance(tool, OfferedFunction):
        return FunctionTool(Function(name, tool.description, tool.parameters, tool.strict))
    if isinstance(tool, OfferedSearch):
        return FunctionTool(Function(name, tool.description, tool.parameters))
    if not isinstance(given := tool.format, GrammarFormat):
        return CustomTool(Custom(name, tool.description))
    grammar = CustomGrammar(given.syntax, given.definition)
    return CustomTool(Custom(name, tool.description, CustomFormat("grammar", grammar)))


def _chosen(tool: ToolReference) -> Tool:
    if tool.type not in ("function", "custom"):
        message = (
            f"tool_choice forces the tool {tool.type}, which this server doesn't have. "
            "Only function and custom tools can be called."
        )
        raise ApiError(400, message, param="tool_choice", code="unsupported_parameter")
    if not tool.name:
        message = f"tool_choice needs the name of the {tool.type} tool."
        raise ApiError(400, message, param="tool_choice")
    name = qualified_name(tool.namespace or None, tool.name)
    return CustomTool(Custom(name)) if tool.type == "custom" else FunctionTool(Function(name))

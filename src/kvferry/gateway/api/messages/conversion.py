"""From a Messages body to the chat that has the same prompt."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, Literal

from msgspec.structs import replace

from kvferry.gateway.api.messages.body import (
    AssistantBlock,
    AssistantMessage,
    ContentBlock,
    CountTokensBody,
    DocumentBlock,
    ImageBlock,
    InputMessage,
    MessagesBody,
    MessagesTool,
    MessagesToolChoice,
    OnlyTextBlock,
    OutputConfig,
    SearchResultBlock,
    SystemBlock,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
)
from kvferry.gateway.api.messages.signature import reasoning_in
from kvferry.gateway.chat.template_probe import thinking_switches
from kvferry.gateway.generation_request import (
    CalledFunction,
    ChatMessage,
    ChatRequest,
    Function,
    FunctionTool,
    JsonSchema,
    Part,
    ResponseFormat,
    Tool,
    ToolCall,
)
from kvferry.gateway.http.errors import ApiError

_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code's first line. It differs between requests, so no prefix would ever be reused."""


class MessagesRequest(ChatRequest, kw_only=True):
    omits_thinking: bool = False


def generation_request(body: MessagesBody) -> MessagesRequest:
    return replace(
        prompt_request(body),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        stream=body.stream,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        ignore_eos=body.ignore_eos,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


def prompt_request(body: CountTokensBody) -> MessagesRequest:
    choice, output = body.tool_choice or MessagesToolChoice(), body.output_config or OutputConfig()
    messages = [*_system(body.system), *_conversation(body.messages)]
    is_prefilled = _take_prefill(messages)
    request = MessagesRequest(
        model=body.model,
        messages=messages,
        continue_final_message=is_prefilled,
        tools=[_tool(tool) for tool in _offered_tools(body)],
        tool_choice=_tool_choice(choice, body.tools),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=output.effort,
        chat_template_kwargs=body.chat_template_kwargs,
        omits_thinking=bool(body.thinking and body.thinking.display == "omitted"),
    )
    if format := output.format or body.output_format:
        request.response_format = ResponseFormat("json_schema", JsonSchema(format.schema))
    if body.thinking and body.thinking.type == "disabled":
        request.reasoning_effort = "none"
    elif body.thinking and not output.effort:
        request.chat_template_kwargs = thinking_switches(True) | body.chat_template_kwargs
    if is_prefilled and request.needs_grammar:
        message = "A final assistant message can't go with an output format or a forced tool call."
        raise ApiError(400, message, param="messages")
    return request


def _take_prefill(messages: list[ChatMessage]) -> bool:
    """Whether the answer continues the last message. An empty one is removed."""
    if messages and (last := messages[-1]).role == "assistant":
        if last.tool_calls:
            message = "The last message has a tool_use block. Send its tool_result after it."
            raise ApiError(400, message, param="messages")
        if last.content:
            return True
        messages.pop()
    if not messages:
        raise ApiError(400, "The messages have no content.", param="messages")
    return False


def _conversation(messages: list[InputMessage]) -> Iterator[ChatMessage]:
    for role, run in groupby(messages, type):
        contents = [_blocks(message.content) for message in run]
        if role is AssistantMessage:  # A client may send each block of a reply as a message.
            yield _assistant(chain.from_iterable(contents))
        elif role is SystemMessage:
            yield from chain.from_iterable(map(_system, contents))
        else:
            yield from _user(contents)


def _blocks(content: str | Sequence[Any] | None) -> Sequence[Any]:
    return [TextBlock(content)] if isinstance(content, str) else content or ()


def _system(content: str | Sequence[SystemBlock | OnlyTextBlock]) -> Iterator[ChatMessage]:
    blocks = (one for one in _blocks(content) if isinstance(one, TextBlock | OnlyTextBlock))
    texts = (_ATTRIBUTION.sub("", block.text) for block in blocks)
    if kept := [text for text in texts if text]:
        yield ChatMessage("system", [*kept])


def _user(contents: list[Sequence[UserBlock]]) -> Iterator[ChatMessage]:
    """The results come first, since templates want them right after their calls."""
    for block in chain.from_iterable(contents):
        if isinstance(block, ToolResultBlock):
            content = _parts(_blocks(block.content))
            yield ChatMessage("tool", content, tool_call_id=block.tool_use_id)
    for blocks in contents:
        if own := [block for block in blocks if not isinstance(block, ToolResultBlock)]:
            yield ChatMessage("user", _parts(own))


def _assistant(blocks: Iterable[AssistantBlock]) -> ChatMessage:
    texts: list[Part | str] = []
    thoughts, calls = [], []
    for block in blocks:
        match block:
            case TextBlock(text) if text:
                texts.append(text)
            case ThinkingBlock(thinking, signature):
                thoughts.append(thinking or reasoning_in(signature))
            case ToolUseBlock(id, name, input):
                calls.append(ToolCall(CalledFunction(name, input), id=id))
    reasoning = "\n".join(filter(None, thoughts))
    return ChatMessage("assistant", texts, tool_calls=calls, reasoning=reasoning)


def _parts(blocks: Iterable[ContentBlock]) -> list[Part | str]:
    parts: list[Part | str] = []
    for block in blocks:
        match block:
            case TextBlock(text):
                parts.append(text)
            case ImageBlock():
                parts.append(Part("image"))
            case DocumentBlock(source, title, context):
                parts += filter(None, (title, context))
                content = source.data if source.type == "text" else source.content
                parts += [Part("document")] if content is None else _parts(_blocks(content))
            case SearchResultBlock(url, title, found):
                parts += [title, url, *(one.text for one in found)]
            case ToolReferenceBlock(name):
                parts.append(name)
    return parts


def _offered_tools(body: CountTokensBody) -> list[MessagesTool]:
    """A system message may withdraw a tool, and a later one may offer it again."""
    is_offered: dict[str | None, bool] = {
        block.tool.name: type(block) is ToolAdditionBlock
        for message in body.messages
        if type(message) is SystemMessage
        for block in _blocks(message.content)
        if isinstance(block, ToolAdditionBlock | ToolRemovalBlock)
    }
    return [tool for tool in body.tools if tool.is_custom and is_offered.get(tool.name, True)]


def _tool(tool: MessagesTool) -> Tool:
    if tool.name is None or tool.input_schema is None:
        raise ApiError(400, "A tool needs a name and an input_schema.", param="tools")
    return FunctionTool(Function(tool.name, tool.description, tool.input_schema, tool.strict))


def _tool_choice(
    choice: MessagesToolChoice, tools: list[MessagesTool]
) -> Literal["none", "auto", "required"] | Tool:
    if choice.type == "auto" or choice.type == "none":
        return choice.type
    forced = [tool for tool in tools if choice.type == "any" or tool.name == choice.name]
    if forced and not any(tool.is_custom for tool in forced):
        message = f"tool_choice forces {forced[0].type}, a tool that only Anthropic's API has."
        raise ApiError(400, message, param="tool_choice")
    if choice.type == "any":
        return "required"
    if choice.name is None:
        raise ApiError(400, "A tool_choice of the type tool needs a name.", param="tool_choice")
    return FunctionTool(Function(choice.name))

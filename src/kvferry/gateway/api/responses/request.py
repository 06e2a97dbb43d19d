"""The body of a Responses request, and the chat request that it becomes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.json import encode
from msgspec.structs import replace

from kvferry.config.bounds import PositiveInt
from kvferry.gateway.api.responses.conversation import Transcript
from kvferry.gateway.api.responses.items import input_items
from kvferry.gateway.api.responses.reasoning import ReasoningOptions
from kvferry.gateway.api.responses.tools import (
    ChosenTool,
    OfferedTool,
    ToolList,
    ToolMode,
    chat_tool_choice,
    chat_tools,
    offered_tools,
)
from kvferry.gateway.generation_request import (
    ChatRequest,
    Effort,
    GenerationRequest,
    Json,
    JsonSchema,
    ResponseFormat,
    ShortText,
    TopCount,
    fields_of,
)
from kvferry.gateway.http.errors import ApiError

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class PlainFormat(Struct, tag="text"):
    pass


class JsonObjectFormat(Struct, tag="json_object"):
    pass


class JsonSchemaFormat(Struct, tag="json_schema"):
    schema: Json
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct, omit_defaults=True):
    format: PlainFormat | JsonObjectFormat | JsonSchemaFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(GenerationRequest, Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    input: str | list[Json] = []
    instructions: str | None = None
    tools: ToolList = []
    tool_choice: ToolMode | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: PositiveInt | None = None
    include: Annotated[list[ShortText], Meta(max_length=64)] = []
    top_logprobs: TopCount = 0
    store: bool = True
    background: bool = False
    previous_response_id: ShortText | None = None
    metadata: Metadata = {}
    user: ShortText | None = None
    safety_identifier: ShortText | None = None
    prompt_cache_key: ShortText | None = None
    chat_template_kwargs: Json = {}
    conversation: str | Json | None = None
    prompt: Json | None = None


class ReportedReasoning(ReasoningOptions):
    summary: None = None


class EchoedOptions(Struct, kw_only=True):
    """What a response says about its request."""

    created_at: int
    instructions: str | None
    tools: list[OfferedTool]
    tool_choice: ToolMode | ChosenTool
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReportedReasoning
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    store: bool
    background: bool
    previous_response_id: str | None
    metadata: dict[str, str]
    user: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None


class ResponseOptions(EchoedOptions, kw_only=True):
    """With the model's output, these make all of a response's events."""

    include: list[str]


class ResponsesRequest(ChatRequest, kw_only=True):
    options: ResponseOptions
    items: list[Json]
    """The request's own input items, if they are to be stored."""
    added_tool_bytes: int = 0
    """The size of the tools that input items have added."""


def convert(
    body: ResponsesBody, history: Sequence[Json], referable: Mapping[str, Json], now: int
) -> ResponsesRequest:
    _refuse_hosted_state(body)
    items, transcript = input_items(body.input, referable), Transcript(body.instructions)
    transcript.extend(history, "previous_response_id")
    transcript.extend(items, "input")
    if not (messages := transcript.messages()):
        raise ApiError(400, "input needs at least one message.", param="input")
    own = offered_tools(body.tools, "tools")
    added = {encode(tool): tool for tool in transcript.tools}
    options = _options(body, [*own, *added.values()], transcript.effort, now)
    common = fields_of(body, GenerationRequest)
    common["max_tokens"] = body.max_output_tokens or body.max_tokens
    common["response_format"] = _response_format(options.text) or body.response_format
    return ResponsesRequest(
        **common,
        messages=messages,
        tools=chat_tools(own, added.values()),
        tool_choice=chat_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=options.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
        logprobs="message.output_text.logprobs" in body.include or body.top_logprobs > 0,
        top_logprobs=body.top_logprobs,
        options=options,
        items=items if body.store else [],
        added_tool_bytes=sum(map(len, added)),
    )


def _refuse_hosted_state(body: ResponsesBody) -> None:
    for name, way_out in (("conversation", "previous_response_id"), ("prompt", "instructions")):
        if getattr(body, name):
            message = f"{name} isn't supported. Use {way_out}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")


def _options(
    body: ResponsesBody, tools: list[OfferedTool], effort: Effort | None, now: int
) -> ResponseOptions:
    text = body.text or TextOptions()
    effort = effort or (body.reasoning.effort if body.reasoning else None)
    changed: Json = {
        "created_at": now,
        "tools": tools,
        "text": replace(text, format=text.format or PlainFormat()),
        "reasoning": ReportedReasoning(effort),
    }
    return ResponseOptions(**fields_of(body, ResponseOptions) | changed)


def _response_format(text: TextOptions) -> ResponseFormat | None:
    match text.format:
        case JsonSchemaFormat(schema=schema):
            return ResponseFormat("json_schema", JsonSchema(schema))
        case JsonObjectFormat():
            return ResponseFormat("json_object")
        case _:
            return None

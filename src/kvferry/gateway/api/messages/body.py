"""What a client of the Messages API sends. Other fields, such as `cache_control`, are ignored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.config.bounds import PositiveInt
from kvferry.gateway.generation_request import (
    Effort,
    Json,
    Priority,
    Probability,
    ShortText,
    Temperature,
    ToolName,
    TopK,
)


class TextBlock(Struct, tag="text"):
    text: str


class OnlyTextBlock(Struct):
    """Where no other block may stand. Outside a union, msgspec wouldn't insist on a tag."""

    type: Literal["text"]
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ImageBlock(Struct, tag="image"):
    pass


class DocumentSource(Struct):
    type: str
    data: str | None = None
    content: str | list[TextBlock | ImageBlock] | None = None


class DocumentBlock(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[OnlyTextBlock]


class ToolReferenceBlock(Struct, tag="tool_reference"):
    tool_name: str


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ContentBlock] | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    pass


class ServerToolUseBlock(Struct, tag="server_tool_use"):
    pass


class WebSearchResultBlock(Struct, tag="web_search_tool_result"):
    pass


class WebFetchResultBlock(Struct, tag="web_fetch_tool_result"):
    pass


ForeignBlock = (
    RedactedThinkingBlock | ServerToolUseBlock | WebSearchResultBlock | WebFetchResultBlock
)
"""These are in a conversation that began at Anthropic, and only its models can read them."""
AssistantBlock = TextBlock | ThinkingBlock | ToolUseBlock | ForeignBlock
UserBlock = ContentBlock | ToolResultBlock


class UserMessage(Struct, tag_field="role", tag="user"):
    content: str | list[UserBlock]


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    content: str | list[AssistantBlock]


class ChangedTool(Struct):
    name: str


class ToolAdditionBlock(Struct, tag="tool_addition"):
    tool: ChangedTool


class ToolRemovalBlock(Struct, tag="tool_removal"):
    tool: ChangedTool


SystemBlock = TextBlock | ToolAdditionBlock | ToolRemovalBlock


class SystemMessage(Struct, tag_field="role", tag="system"):
    content: str | list[SystemBlock] = ""


InputMessage = UserMessage | AssistantMessage | SystemMessage


class MessagesTool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_custom(self) -> bool:
        """Any other is one of Anthropic's own, such as web search, which has no schema."""
        return self.type in (None, "custom")


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Struct, kw_only=True):
    """The fields that decide the prompt."""

    model: str | None = None
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[OnlyTextBlock] = ""
    tools: Annotated[list[MessagesTool], Meta(max_length=512)] = []
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """Where older clients put `output_config.format`."""
    chat_template_kwargs: Json = {}


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: PositiveInt
    stop_sequences: Annotated[list[ShortText], Meta(max_length=64)] = []
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: int | None = None
    ignore_eos: bool = False
    priority: Priority = 0
    cache_salt: ShortText | None = None

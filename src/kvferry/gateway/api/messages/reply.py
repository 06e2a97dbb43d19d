"""What the Messages API answers: a whole message, or the events of a stream."""

from typing import Literal

from msgspec import Struct

from kvferry.gateway.api.messages.body import TextBlock, ThinkingBlock, ToolUseBlock

ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock
StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class MessageUsage(Struct):
    input_tokens: int
    """The prompt's tokens that were not read from the cache."""
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class MessageStopCause(Struct):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageReply(Struct, tag="message"):
    id: str
    model: str
    content: list[ReplyBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"


class TextBlockDelta(Struct, tag="text_delta"):
    text: str


class ThinkingBlockDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


BlockDelta = TextBlockDelta | ThinkingBlockDelta | SignatureDelta | InputJsonDelta


class MessageStart(Struct, tag="message_start"):
    message: MessageReply


class ContentBlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: ReplyBlock


class ContentBlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: BlockDelta


class ContentBlockStop(Struct, tag="content_block_stop"):
    index: int


class MessageDelta(Struct, tag="message_delta"):
    delta: MessageStopCause
    usage: MessageUsage


class MessageStop(Struct, tag="message_stop"):
    pass


class MessagePing(Struct, tag="ping"):
    pass


BlockEvent = ContentBlockStart | ContentBlockDelta | ContentBlockStop
StreamEvent = MessageStart | BlockEvent | MessageDelta | MessageStop | MessagePing


class InputTokens(Struct):
    input_tokens: int

"""Anthropic's messages."""

from kvferry.gateway.api.adapter import Adapter, ReplyContext, named_event
from kvferry.gateway.api.messages.blocks import BlockBuilder, whole_blocks
from kvferry.gateway.api.messages.body import MessagesBody, TextBlock
from kvferry.gateway.api.messages.conversion import MessagesRequest, generation_request
from kvferry.gateway.api.messages.reply import (
    BlockEvent,
    ContentBlockDelta,
    MessageDelta,
    MessagePing,
    MessageReply,
    MessageStart,
    MessageStop,
    MessageStopCause,
    MessageUsage,
    ReplyBlock,
    StreamEvent,
    TextBlockDelta,
)
from kvferry.gateway.api.unsupported import parse_supported
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import AnthropicError, ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import End


def _sse(event: StreamEvent | AnthropicError) -> bytes:
    return named_event(str(event.__struct_config__.tag), event)


class MessagesAdapter(Adapter[MessagesRequest]):
    route = "POST /v1/messages"
    summary = "Answer a chat, as Anthropic's API does."
    id_prefix = "msg_"
    body_type = MessagesBody
    input_fields = ("messages", "system")
    schema_fields = ("tools", "tool_choice", "output_config", "output_format")
    reply_type = MessageReply
    chunk_type = StreamEvent
    keep_alive = _sse(MessagePing())

    def __init__(self, body: MessagesRequest, context: ReplyContext) -> None:
        super().__init__(body, context)
        self._blocks = BlockBuilder(context.id, body.omits_thinking)
        self._gathered = OutputDelta(0, [], [], [], [])
        self._end: End | None = None

    @classmethod
    def parse(cls, content: Json) -> MessagesRequest:
        return generation_request(parse_supported(content, MessagesBody))

    def gather(self, deltas: list[OutputDelta]) -> None:
        for delta in deltas:
            self._gathered.extend(delta)

    def whole_reply(self) -> MessageReply:
        return self._message(whole_blocks(self._block_events([self._gathered])))

    def stream_start(self) -> bytes:
        return _sse(MessageStart(self._message([])))

    def chunks(self, deltas: list[OutputDelta]) -> bytes:
        return b"".join(map(_sse, self._block_events(deltas)))

    def chunk_template(self) -> bytes | None:
        if type(self._blocks.open) is not TextBlock:
            return None
        chunk = _sse(ContentBlockDelta(self._blocks.index, TextBlockDelta("?")))
        return chunk.replace(b'"?"', b"%b")

    def stream_end(self) -> bytes:
        return _sse(MessageDelta(self._stop_cause(), self._usage())) + _sse(MessageStop())

    def stream_error(self, error: ApiError) -> bytes:
        return _sse(error.anthropic_body())

    def _block_events(self, deltas: list[OutputDelta]) -> list[BlockEvent]:
        out: list[BlockEvent] = []
        for delta in deltas:
            for event in delta.events:
                out += self._blocks.add(event)
            self._end = delta.end
        return out

    def _message(self, content: list[ReplyBlock]) -> MessageReply:
        context, cause = self._context, self._stop_cause()
        return MessageReply(
            context.id,
            context.model,
            content,
            cause.stop_reason,
            cause.stop_sequence,
            self._usage(),
        )

    def _stop_cause(self) -> MessageStopCause:
        if not (end := self._end):
            return MessageStopCause()
        if end.stop_string is not None:
            return MessageStopCause("stop_sequence", end.stop_string)
        if end.finish == "stop":
            return MessageStopCause("tool_use" if end.has_calls else "end_turn")
        had_room = self._context.count_tokens().output == self._body.max_tokens
        return MessageStopCause("max_tokens" if had_room else "model_context_window_exceeded")

    def _usage(self) -> MessageUsage:
        prompt, cached, output = self._context.count_tokens()
        return MessageUsage(prompt - cached, cached, output)

"""From the events of a model's output to the content blocks of a message."""

import msgspec

from kvferry.gateway.api.messages.body import TextBlock, ThinkingBlock, ToolUseBlock
from kvferry.gateway.api.messages.reply import (
    BlockEvent,
    ContentBlockDelta,
    ContentBlockStart,
    ContentBlockStop,
    InputJsonDelta,
    ReplyBlock,
    SignatureDelta,
    TextBlockDelta,
    ThinkingBlockDelta,
)
from kvferry.gateway.api.messages.signature import signature_of
from kvferry.gateway.generation_request import Json
from kvferry.gateway.parsers.events import Arguments, CallStart, End, Event, Reasoning, Text


class BlockBuilder:
    """One block is open at a time. An event of another kind closes it."""

    def __init__(self, message_id: str, omits_thinking: bool) -> None:
        self.index = -1
        self.open: ReplyBlock | None = None
        self._call_prefix = f"toolu_{message_id[-24:]}"
        self._omits_thinking = omits_thinking
        self._omitted: list[str] = []

    def add(self, event: Event) -> list[BlockEvent]:
        out: list[BlockEvent] = []
        match event:
            case Text(text):
                if type(self.open) is not TextBlock:
                    out = self._start(TextBlock(""))
                out.append(ContentBlockDelta(self.index, TextBlockDelta(text)))
            case Reasoning(text):
                if type(self.open) is not ThinkingBlock:
                    out = self._start(ThinkingBlock("", ""))
                if self._omits_thinking:
                    self._omitted.append(text)
                else:
                    out.append(ContentBlockDelta(self.index, ThinkingBlockDelta(text)))
            case Arguments(_, text):
                out.append(ContentBlockDelta(self.index, InputJsonDelta(text)))
            case CallStart(index, name):
                out = self._start(ToolUseBlock(f"{self._call_prefix}{index}", name, {}))
            case End():
                out = self._stop()
        return out

    def _start(self, block: ReplyBlock) -> list[BlockEvent]:
        out = self._stop()
        self.index, self.open = self.index + 1, block
        return [*out, ContentBlockStart(self.index, block)]

    def _stop(self) -> list[BlockEvent]:
        block, self.open = self.open, None
        if type(block) is ThinkingBlock:
            signature, self._omitted = signature_of("".join(self._omitted)), []
            signed = ContentBlockDelta(self.index, SignatureDelta(signature))
            return [signed, ContentBlockStop(self.index)]
        return [ContentBlockStop(self.index)] if block else []


def whole_blocks(events: list[BlockEvent]) -> list[ReplyBlock]:
    """What a client would put together from these events."""
    blocks: list[ReplyBlock] = []
    texts: list[str] = []
    signature = ""
    for event in events:
        match event:
            case ContentBlockStart(_, block):
                blocks.append(block)
            case ContentBlockDelta(_, SignatureDelta(text)):
                signature = text
            case ContentBlockDelta(
                _, TextBlockDelta(text) | ThinkingBlockDelta(text) | InputJsonDelta(text)
            ):
                texts.append(text)
            case ContentBlockStop():
                blocks[-1], texts = _filled(blocks[-1], "".join(texts), signature), []
    return blocks


def _filled(block: ReplyBlock, text: str, signature: str) -> ReplyBlock:
    if isinstance(block, ToolUseBlock):
        return ToolUseBlock(block.id, block.name, _input(text))
    return TextBlock(text) if isinstance(block, TextBlock) else ThinkingBlock(text, signature)


def _input(arguments: str) -> Json:
    """An input must be an object, even that of a call that `max_tokens` cut short."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}

"""OpenAI's chat completions."""

import secrets
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from kvferry.gateway.api.openai import (
    ChatBody,
    ChunkUsage,
    OpenAiAdapter,
    OpenAiFinishReason,
    ReplyHead,
    Usage,
    sse,
)
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import Arguments, CallStart, Event, Reasoning, Text, text_of
from kvferry.models.tokenizer import Tokenizer


class ReplyFunction(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ReplyCustom(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    input: str


class ReplyToolCall(Struct):
    """In a stream, each part of a call has its index, and only the first has its id and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: ReplyFunction | UnsetType = UNSET
    custom: ReplyCustom | UnsetType = UNSET


class ReplyMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ReplyToolCall] | UnsetType = UNSET


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason | None
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(ReplyHead):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChunkChoice(Struct):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: OpenAiFinishReason | None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(ReplyHead):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: ChunkUsage = UNSET


class ChatAdapter(OpenAiAdapter[ChatBody]):
    route = "POST /v1/chat/completions"
    summary = "Answer a chat."
    id_prefix = "chatcmpl-"
    body_type = ChatBody
    reply_type = ChatCompletion
    chunk_type = ChatChunk

    def stream_start(self) -> bytes:
        empty = (OutputDelta(index, [], [], [], []) for index in range(self._body.n))
        chunks = [self._chunk([delta], self._running_usage()) for delta in empty]
        for chunk in chunks:
            chunk.choices[0].delta.role = "assistant"
        return b"".join(map(sse, chunks))

    def _reply(self, deltas: list[OutputDelta], usage: Usage) -> ChatCompletion:
        choices = [
            ChatChoice(delta.index, self._message(delta.events, is_whole=True), *self._rest(delta))
            for delta in deltas
        ]
        return ChatCompletion(*self._head, "chat.completion", choices, usage)

    def _chunk(self, deltas: list[OutputDelta], usage: ChunkUsage) -> ChatChunk:
        choices = [
            ChunkChoice(delta.index, self._message(delta.events), *self._rest(delta))
            for delta in deltas
        ]
        return ChatChunk(*self._head, "chat.completion.chunk", choices, usage)

    def _message(self, events: list[Event], *, is_whole: bool = False) -> ReplyMessage:
        message = ReplyMessage("assistant", None) if is_whole else ReplyMessage()
        if len(events) == 1 and type(only := events[0]) is Text:  # true of nearly every chunk
            message.content = only.text
            return message
        text, calls = text_of(events), _tool_calls(events, is_whole)
        reasoning = "".join([event.text for event in events if type(event) is Reasoning])
        if text or not (reasoning or calls):
            message.content = text
        if reasoning and self._body.include_reasoning:
            # vLLM has used both names, and clients look for one or the other.
            message.reasoning = message.reasoning_content = reasoning
        if calls:
            message.tool_calls = calls
        return message

    def _rest(
        self, delta: OutputDelta
    ) -> tuple[ChatLogprobs | None, OpenAiFinishReason | None, list[int] | UnsetType]:
        """The fields of a choice that follow its message."""
        finish: OpenAiFinishReason | None = None
        if end := delta.end:
            chose_to_call = end.has_calls and not self._body.names_one_tool
            finish = "tool_calls" if end.finish == "stop" and chose_to_call else end.finish
        scores = token_logprobs(delta, self._context.tokenizer) if delta.logprobs else None
        return ChatLogprobs(scores) if scores else None, finish, self._token_ids(delta)


def token_logprobs(delta: OutputDelta, tokenizer: Tokenizer) -> list[TokenLogprob]:
    def entry(token: int, value: float) -> tuple[str, float, list[int]]:
        data = tokenizer.token_bytes(token)
        return data.decode(errors="backslashreplace"), value, list(data)

    return [
        TokenLogprob(*entry(token, own.chosen), [TopLogprob(*entry(*top)) for top in own.top])
        for token, own in zip(delta.tokens, delta.logprobs, strict=True)
    ]


def _tool_calls(events: list[Event], is_whole: bool) -> list[ReplyToolCall]:
    parts: dict[int, list[CallStart | Arguments]] = {}
    for event in events:
        if isinstance(event, CallStart | Arguments):
            parts.setdefault(event.index, []).append(event)
    return [_tool_call(own, UNSET if is_whole else index) for index, own in parts.items()]


def _tool_call(parts: list[CallStart | Arguments], index: int | UnsetType) -> ReplyToolCall:
    call, first = ReplyToolCall(index), parts[0]
    name = first.name if isinstance(first, CallStart) else UNSET
    text = "".join(part.text for part in parts if isinstance(part, Arguments))
    if name is not UNSET:
        call.id = f"call_{secrets.token_hex(12)}"
        call.type = "custom" if first.is_custom else "function"
    if first.is_custom:
        call.custom = ReplyCustom(name=name, input=text)
    else:
        call.function = ReplyFunction(name=name, arguments=text)
    return call

"""What OpenAI's chat and text completions share: options, the envelope, the usage and events."""

import time
from abc import abstractmethod
from typing import Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from kvferry.gateway.api.adapter import Adapter, ReplyContext
from kvferry.gateway.generation_request import ChatRequest, TextRequest
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import Text

OpenAiFinishReason = Literal["stop", "length", "tool_calls"]

_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatBody(ChatRequest, kw_only=True):
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


class TextBody(TextRequest, kw_only=True):
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


B = TypeVar("B", bound=ChatBody | TextBody)


class PromptDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


ChunkUsage = Usage | UnsetType | None


class ReplyHead(Struct):
    id: str
    created: int
    model: str


class OpenAiAdapter(Adapter[B]):
    def __init__(self, body: B, context: ReplyContext) -> None:
        super().__init__(body, context)
        options = body.stream_options or StreamOptions()
        self._head = context.id, int(time.time()), context.model
        self._includes_usage = options.include_usage
        self._has_running_usage = options.include_usage and options.continuous_usage_stats
        self._reports_each_token = body.return_token_ids or self._has_running_usage
        self._gathered: dict[int, OutputDelta] = {}

    def gather(self, deltas: list[OutputDelta]) -> None:
        for delta in deltas:
            if earlier := self._gathered.get(delta.index):
                earlier.extend(delta)
            else:
                self._gathered[delta.index] = delta

    def whole_reply(self) -> Struct:
        return self._reply([delta for _, delta in sorted(self._gathered.items())], self._usage())

    def chunks(self, deltas: list[OutputDelta]) -> bytes:
        each = self._reports_each_token
        shown = [delta for delta in deltas if each or delta.events or delta.logprobs]
        return b"".join([sse(self._chunk([delta], self._running_usage())) for delta in shown])

    def chunk_template(self) -> bytes | None:
        if self._reports_each_token:
            return None
        chunk = self.chunks([OutputDelta(0, [Text("?")], [], [], [])]).replace(b"%", b"%%")
        return b"%b".join(chunk.rsplit(b'"?"', 1))

    def stream_end(self) -> bytes:
        return (sse(self._chunk([], self._usage())) if self._includes_usage else b"") + _DONE

    def stream_error(self, error: ApiError) -> bytes:
        return sse(error.body()) + _DONE

    @abstractmethod
    def _reply(self, deltas: list[OutputDelta], usage: Usage) -> Struct:
        """Each delta is a whole choice."""

    @abstractmethod
    def _chunk(self, deltas: list[OutputDelta], usage: ChunkUsage) -> Struct: ...

    def _usage(self) -> Usage:
        prompt, cached, output = self._context.count_tokens()
        return Usage(prompt, output, prompt + output, PromptDetails(cached))

    def _running_usage(self) -> ChunkUsage:
        if not self._includes_usage:
            return UNSET
        return self._usage() if self._has_running_usage else None

    def _token_ids(self, delta: OutputDelta) -> list[int] | UnsetType:
        return delta.tokens if self._body.return_token_ids else UNSET

    def _token_text(self, token: int) -> str:
        return self._context.tokenizer.token_bytes(token).decode(errors="backslashreplace")


def sse(content: Struct) -> bytes:
    return b"data: %b\n\n" % _encode(content)

"""The interface that each protocol implements. Nothing below it knows which one a client used."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Generic, TypeVar, cast

from msgspec import Struct
from msgspec.json import encode

from kvferry.gateway.api.unsupported import parse_supported
from kvferry.gateway.generation import TokenCounts
from kvferry.gateway.generation_request import ChatRequest, Json, TextRequest
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.output_processor import OutputDelta
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.types import SamplingParams

B = TypeVar("B", bound=ChatRequest | TextRequest)


@dataclass(frozen=True)
class ReplyContext:
    id: str
    model: str
    tokenizer: Tokenizer
    began_at: float
    """When the request arrived, on the monotonic clock."""
    count_tokens: Callable[[], TokenCounts]
    sampling: SamplingParams | None = None
    """With the model's defaults filled in. None if the request was refused."""


class Route(ABC, Generic[B]):
    """A route whose body holds a prompt."""

    route: str
    summary: str
    body_type: type[Struct]
    """The body as clients send it. `parse` converts it, unless it is a `B` itself."""
    prompt_field = "prompt"
    """The field that becomes `TextRequest.prompt`."""
    input_fields: tuple[str, ...] = ("prompt", "messages")
    """The fields that may be as large as a body."""
    schema_fields: tuple[str, ...] = ("tools", "tool_choice", "response_format")
    """The fields that --max-schema-bytes limits."""
    reply_type: type[Struct]
    chunk_type: type[Struct] | UnionType | None = None
    """None if the route never streams."""
    stream_media_type = b"text/event-stream; charset=utf-8"

    @classmethod
    def parse(cls, content: Json) -> B:
        return cast(B, parse_supported(content, cls.body_type))

    @classmethod
    def schema_bytes_in_input(cls, body: B) -> int:
        """What else --max-schema-bytes limits, since a conversation may declare tools too."""
        return 0


class TokenizerRoute(Route[B]):
    """It answers from the prompt's tokens, without running the model."""

    @staticmethod
    @abstractmethod
    def answer(body: B, tokens: Sequence[int], inputs: InputProcessor) -> Struct: ...


class Adapter(Route[B]):
    """The class declares a route that generates. An instance encodes one reply."""

    id_prefix = "cmpl-"
    keep_alive = b": keep-alive\n\n"
    """Bytes that a reader of the stream ignores."""

    def __init__(self, body: B, context: ReplyContext) -> None:
        self.is_stream = body.stream and self.chunk_type is not None
        self._body = body
        self._context = context

    def own_error(self, error: ApiError) -> ApiError:
        """An error from before the reply began, in the terms of this protocol."""
        return error

    @abstractmethod
    def gather(self, deltas: list[OutputDelta]) -> None:
        """Keep output for `whole_reply`."""

    @abstractmethod
    def whole_reply(self) -> Struct: ...

    def stream_start(self) -> bytes:
        return b""

    @abstractmethod
    def chunks(self, deltas: list[OutputDelta]) -> bytes: ...

    def chunk_template(self) -> bytes | None:
        """The first choice's chunk, with `%b` for its text in JSON, if only that text varies.

        It is asked for once all further output is plain text, and again until there is one.
        """
        return None

    def text_encoder(self) -> Callable[[str], bytes] | None:
        """A faster `chunks` for one piece of the first choice's text, if there is one."""
        template = self.chunk_template()
        return (lambda text: template % encode(text)) if template else None

    def stream_end(self) -> bytes:
        return b""

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes:
        """The end of a stream that failed."""


def named_event(name: str, content: object) -> bytes:
    """A server-sent event, as the Messages and Responses APIs write them."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(content))

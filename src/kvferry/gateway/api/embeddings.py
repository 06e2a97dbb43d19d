"""OpenAI's embeddings. Each input is a request of its own, as each choice of a completion is."""

from typing import Any, Literal

import msgspec
import numpy
from msgspec import Struct

from kvferry.config.bounds import PositiveInt
from kvferry.gateway.api.adapter import Adapter, ReplyContext
from kvferry.gateway.api.unsupported import parse_supported
from kvferry.gateway.generation_request import (
    EmbeddingRequest,
    EncodingFormat,
    Json,
    Priority,
    ShortText,
    Truncation,
    fields_of,
)
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta


class EmbeddingBody(Struct):
    input: str | list[int | str | list[int]]
    model: str | None = None
    encoding_format: EncodingFormat = "float"
    dimensions: PositiveInt | None = None
    truncate_prompt_tokens: Truncation | None = None
    add_special_tokens: bool = True
    use_activation: bool | None = None
    normalize: bool | None = None
    priority: Priority = 0
    cache_salt: ShortText | None = None
    # These are vLLM's and llama.cpp's, with their neutral values. Another would change the reply.
    embd_normalize: Literal[2] = 2
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    padding: Literal["do_not_pad"] = "do_not_pad"
    truncation_side: Literal["right"] = "right"


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    id: str
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class EmbeddingsAdapter(Adapter[EmbeddingRequest]):
    route = "POST /v1/embeddings"
    summary = "Embed texts."
    body_type = EmbeddingBody
    reply_type = EmbeddingList
    prompt_field = "input"
    input_fields = ("input",)
    id_prefix = "embd-"

    def __init__(self, body: EmbeddingRequest, context: ReplyContext) -> None:
        super().__init__(body, context)
        self._encoded: dict[int, Any] = {}

    @classmethod
    def parse(cls, content: Json) -> EmbeddingRequest:
        body = parse_supported(content, EmbeddingBody)
        return EmbeddingRequest(prompt=body.input, **fields_of(body, EmbeddingRequest))

    def gather(self, deltas: list[OutputDelta]) -> None:
        """Each is encoded as it comes, since encoding millions of floats would stall the loop."""
        for delta in deltas:
            vector = numpy.frombuffer(delta.embedding, "<f4")
            if (size := self._body.dimensions) and size < len(vector):
                vector = vector[:size] / (numpy.linalg.norm(vector[:size]) or 1)
            # msgspec writes bytes in base64.
            value = vector.tolist() if self._body.encoding_format == "float" else vector.tobytes()
            self._encoded[delta.index] = msgspec.Raw(msgspec.json.encode(value))

    def whole_reply(self) -> EmbeddingList:
        context, tokens = self._context, self._context.count_tokens().prompt
        data = [Embedding("embedding", *pair) for pair in sorted(self._encoded.items())]
        usage = EmbeddingUsage(tokens, tokens)
        return EmbeddingList(context.id, "list", context.model, data, usage)

    def chunks(self, deltas: list[OutputDelta]) -> bytes:
        raise AssertionError("Embeddings are never streamed.")

    def stream_error(self, error: ApiError) -> bytes:
        raise AssertionError("Embeddings are never streamed.")

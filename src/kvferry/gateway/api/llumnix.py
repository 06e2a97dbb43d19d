"""Llumnix's /generate and /generate_benchmark."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvferry.gateway.api.adapter import Adapter, ReplyContext
from kvferry.gateway.api.openai import TextBody
from kvferry.gateway.generation_request import GenerationRequest
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import text_of

_MOST_ECHOED = 16 << 20


class GenerateBody(TextBody, kw_only=True):
    prompt: str

    def __post_init__(self) -> None:
        if self.n > 1 and self.n * len(self.prompt) > _MOST_ECHOED:
            why = f"Each record would repeat the prompt for over {_MOST_ECHOED} characters."
            raise ApiError(400, f"{why} Lower n, or use /v1/completions.", param="n")

    def drop_input(self) -> int:
        """The prompt is kept, since the reply repeats it."""
        return GenerationRequest.drop_input(self) + self.n * len(self.prompt)


class Generated(Struct):
    text: list[str]


class Benchmarked(Struct):
    request_id: str
    generated_text: str
    num_output_tokens_cf: int
    per_token_latency: list[Annotated[list[float], Meta(min_length=2, max_length=2)]]


class GenerateAdapter(Adapter[GenerateBody]):
    route = "POST /generate"
    summary = "Continue a text, in Llumnix's format."
    body_type = GenerateBody
    reply_type: type[Struct] = Generated
    chunk_type: type[Struct] | None = Generated
    stream_media_type = b"application/octet-stream"
    keep_alive = b" "

    def __init__(self, body: GenerateBody, context: ReplyContext) -> None:
        super().__init__(body, context)
        self._texts = [body.prompt] * body.n

    def gather(self, deltas: list[OutputDelta]) -> None:
        for delta in deltas:
            self._texts[delta.index] += text_of(delta.events)

    def whole_reply(self) -> Struct:
        return Generated(self._texts)

    def chunks(self, deltas: list[OutputDelta]) -> bytes:
        self.gather(deltas)
        return _record(self.whole_reply()) if deltas else b""

    def stream_error(self, error: ApiError) -> bytes:
        return _record(error.body())


class GenerateBenchmarkAdapter(GenerateAdapter):
    """It reports only the first choice."""

    route = "POST /generate_benchmark"
    summary = "Continue a text and time each token, in Llumnix's format."
    reply_type = Benchmarked
    chunk_type = None

    def __init__(self, body: GenerateBody, context: ReplyContext) -> None:
        super().__init__(body, context)
        self._texts = [""] * body.n
        self._last_at = context.began_at
        self._latencies: list[list[float]] = []

    def gather(self, deltas: list[OutputDelta]) -> None:
        super().gather(deltas)
        now, wall_s = time.monotonic(), time.time()
        for delta in deltas:
            if delta.tokens and not delta.index:
                self._latencies.append([wall_s, (now - self._last_at) * 1000])
                self._last_at = now

    def whole_reply(self) -> Struct:
        return Benchmarked(self._context.id, self._texts[0], len(self._latencies), self._latencies)


def _record(content: Struct) -> bytes:
    return msgspec.json.encode(content) + b"\0"

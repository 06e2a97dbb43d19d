"""The bodies and replies of Llumnix's routes."""

import time

import msgspec

from kvferry.gateway.api.bodies import Body, Json, TextBody
from kvferry.gateway.api.replies import Format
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
        """The reply repeats the prompt."""
        return Body.drop_input(self) + self.n * len(self.prompt)


class GenerateFormat(Format):
    stream_type = b"application/octet-stream"
    keep_alive = b" "

    def __init__(self, body: GenerateBody) -> None:
        super().__init__()
        self.is_stream = body.stream
        self._texts = [body.prompt] * body.n

    def gather(self, pieces: list[OutputDelta]) -> None:
        for piece in pieces:
            self._texts[piece.index] += text_of(piece.events)

    def whole(self) -> Json:
        return {"text": self._texts}

    def chunks(self, pieces: list[OutputDelta]) -> bytes:
        self.gather(pieces)
        return _record({"text": self._texts}) if pieces else b""

    def broken(self, error: ApiError) -> bytes:
        return _record(error.body())


class BenchmarkFormat(GenerateFormat):
    """Of the first choice, and never streamed."""

    def __init__(self, id: str, body: GenerateBody, began_at: float) -> None:
        super().__init__(body)
        self.is_stream = False
        self._id = id
        self._texts = [""] * body.n
        self._last_at = began_at
        self._latencies: list[tuple[float, float]] = []

    def gather(self, pieces: list[OutputDelta]) -> None:
        super().gather(pieces)
        now, wall_s = time.monotonic(), time.time()
        for piece in pieces:
            if piece.tokens and not piece.index:
                self._latencies.append((wall_s, (now - self._last_at) * 1000))
                self._last_at = now

    def whole(self) -> Json:
        return {
            "request_id": self._id,
            "generated_text": self._texts[0],
            "num_output_tokens_cf": len(self._latencies),
            "per_token_latency": self._latencies,
        }


def _record(content: Json) -> bytes:
    return msgspec.json.encode(content) + b"\0"

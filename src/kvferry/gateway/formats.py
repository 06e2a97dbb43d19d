"""How pieces are written: the interface, and OpenAI's reply objects."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from kvferry.chat.said import CallPart, Said
from kvferry.gateway.answer import Piece
from kvferry.gateway.bodies import Body, ChatBody, Json, NamedChoice
from kvferry.gateway.errors import ApiError
from kvferry.tokenizer.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class Format(ABC):
    is_stream: bool
    stream_type: bytes
    keep_alive: bytes
    """What a reader of the stream passes over."""

    def __init__(self) -> None:
        self._joined: dict[int, Piece] = {}

    def gather(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if joined := self._joined.get(piece.index):
                joined.add(piece)
            else:
                self._joined[piece.index] = piece

    @abstractmethod
    def whole(self) -> Json:
        """Of all that was gathered."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def chunks(self, pieces: list[Piece]) -> bytes: ...

    def mould(self) -> bytes | None:
        """The first choice's chunk, with `%b` for its text in JSON, if no more of it changes."""
        return None

    def closing(self) -> bytes:
        return b""

    @abstractmethod
    def broken(self, error: ApiError) -> bytes:
        """The end of a stream that failed."""


class OpenAiFormat(Format):
    stream_type = b"text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"
    _whole_object: str
    _chunk_object: str

    def __init__(
        self, id: str, model: str, body: Body, tokenizer: Tokenizer, usage: Callable[[], Json]
    ) -> None:
        super().__init__()
        self.is_stream = body.stream
        self._body = body
        self._tokenizer = tokenizer
        self._head = {"id": id, "created": int(time.time()), "model": model}
        self._usage = usage
        self._tells_of_each_token = body.return_token_ids or body.wants_running_usage

    def whole(self) -> Json:
        choices = [self._choice(self._all(p.said), p) for _, p in sorted(self._joined.items())]
        return {
            **self._head,
            "object": self._whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, pieces: list[Piece]) -> bytes:
        each = self._tells_of_each_token
        return b"".join(
            [self._event(p) for p in pieces if each or p.said or p.finish or p.logprobs]
        )

    def mould(self) -> bytes | None:
        if self._tells_of_each_token:
            return None
        event = self._event(Piece(0, Said("?"), [], [], [])).replace(b"%", b"%%")
        return b"%b".join(event.rsplit(b'"?"', 1))

    def closing(self) -> bytes:
        return (self._chunk([]) if self._body.include_usage else b"") + _DONE

    def broken(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % _encode(error.body()) + _DONE

    def _event(self, piece: Piece) -> bytes:
        return self._chunk([self._choice(self._delta(piece.said), piece)])

    @abstractmethod
    def _all(self, said: Said) -> Json: ...

    @abstractmethod
    def _delta(self, said: Said) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def _finish_reason(self, piece: Piece) -> str | None:
        return piece.finish

    def _spelt(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _choice(self, content: Json, piece: Piece) -> Json:
        choice = {
            "index": piece.index,
            **content,
            "logprobs": self._logprobs(piece) if piece.logprobs else None,
            "finish_reason": self._finish_reason(piece),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _chunk(self, choices: list[Any]) -> bytes:
        chunk = {**self._head, "object": self._chunk_object, "choices": choices}
        if self._body.include_usage:
            chunk["usage"] = (
                self._usage() if self._body.wants_running_usage or not choices else None
            )
        return b"data: %b\n\n" % _encode(chunk)


class TextFormat(OpenAiFormat):
    _whole_object = _chunk_object = "text_completion"

    def _all(self, said: Said) -> Json:
        return {"text": said.content}

    _delta = _all

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "tokens": [self._spelt(token) for token in piece.tokens],
            "token_logprobs": [logprobs.chosen for logprobs in piece.logprobs],
            "top_logprobs": [
                {self._spelt(id): value for id, value in (*logprobs.top, (token, logprobs.chosen))}
                for token, logprobs in zip(piece.tokens, piece.logprobs, strict=True)
            ],
            "text_offset": piece.offsets,
        }


class ChatFormat(OpenAiFormat):
    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        pieces = (Piece(index, Said(), [], [], []) for index in range(self._body.n))
        return b"".join(self._chunk([self._choice(role, piece)]) for piece in pieces)

    def _all(self, said: Said) -> Json:
        calls = [_call(part) for part in said.calls]
        return {"message": {"role": "assistant", "content": None} | self._fields(said, calls)}

    def _delta(self, said: Said) -> Json:
        calls = [{"index": part.index} | _call(part) for part in said.calls]
        return {"delta": self._fields(said, calls)}

    def _fields(self, said: Said, calls: list[Json]) -> Json:
        fields: Json = {"content": said.content} if said.content or not said else {}
        if said.reasoning and self._body.include_reasoning:
            # vLLM has used both names, and clients look for one or the other.
            fields["reasoning"] = fields["reasoning_content"] = said.reasoning
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _finish_reason(self, piece: Piece) -> str | None:
        chose_to_call = piece.has_calls and not isinstance(self._body.tool_choice, NamedChoice)
        return "tool_calls" if piece.finish == "stop" and chose_to_call else piece.finish

    def _logprobs(self, piece: Piece) -> Json:
        def entry(token: int, value: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._spelt(token), "logprob": value, "bytes": data}

        content = [
            entry(token, logprobs.chosen) | {"top_logprobs": [entry(*one) for one in logprobs.top]}
            for token, logprobs in zip(piece.tokens, piece.logprobs, strict=True)
        ]
        return {"content": content}


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

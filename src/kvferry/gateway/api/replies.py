"""How pieces are written: the interface, and OpenAI's reply objects."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from kvferry.gateway.api.bodies import Body, ChatBody, Json
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.parsers.events import (
    Arguments,
    CallStart,
    End,
    Event,
    Reasoning,
    Text,
    text_of,
)
from kvferry.models.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class Format(ABC):
    is_stream: bool
    stream_type: bytes
    keep_alive: bytes
    """What a reader of the stream passes over."""

    def __init__(self) -> None:
        self._joined: dict[int, OutputDelta] = {}

    def gather(self, pieces: list[OutputDelta]) -> None:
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
    def chunks(self, pieces: list[OutputDelta]) -> bytes: ...

    def chunk_template(self) -> bytes | None:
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
        choices = [self._choice(self._all(p.events), p) for _, p in sorted(self._joined.items())]
        return {
            **self._head,
            "object": self._whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, pieces: list[OutputDelta]) -> bytes:
        each = self._tells_of_each_token
        return b"".join([self._event(p) for p in pieces if each or p.events or p.logprobs])

    def chunk_template(self) -> bytes | None:
        if self._tells_of_each_token:
            return None
        event = self._event(OutputDelta(0, [Text("?")], [], [], [])).replace(b"%", b"%%")
        return b"%b".join(event.rsplit(b'"?"', 1))

    def closing(self) -> bytes:
        return (self._chunk([]) if self._body.include_usage else b"") + _DONE

    def broken(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % _encode(error.body()) + _DONE

    def _event(self, piece: OutputDelta) -> bytes:
        return self._chunk([self._choice(self._delta(piece.events), piece)])

    @abstractmethod
    def _all(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def _delta(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: OutputDelta) -> Json: ...

    def _finish_reason(self, end: End) -> str:
        return end.finish

    def _spelt(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _choice(self, content: Json, piece: OutputDelta) -> Json:
        choice = {
            "index": piece.index,
            **content,
            "logprobs": self._logprobs(piece) if piece.logprobs else None,
            "finish_reason": self._finish_reason(end) if (end := piece.end) else None,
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

    def _all(self, events: list[Event]) -> Json:
        return {"text": text_of(events)}

    _delta = _all

    def _logprobs(self, piece: OutputDelta) -> Json:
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
        pieces = (OutputDelta(index, [], [], [], []) for index in range(self._body.n))
        return b"".join(self._chunk([self._choice(role, piece)]) for piece in pieces)

    def _all(self, events: list[Event]) -> Json:
        fields = self._fields(events, list(_calls(events).values()))
        return {"message": {"role": "assistant", "content": None} | fields}

    def _delta(self, events: list[Event]) -> Json:
        calls = [{"index": index} | call for index, call in _calls(events).items()]
        return {"delta": self._fields(events, calls)}

    def _fields(self, events: list[Event], calls: list[Json]) -> Json:
        text = text_of(events)
        reasoning = "".join([event.text for event in events if type(event) is Reasoning])
        fields: Json = {"content": text} if text or not (reasoning or calls) else {}
        if reasoning and self._body.include_reasoning:
            # vLLM has used both names, and clients look for one or the other.
            fields["reasoning"] = fields["reasoning_content"] = reasoning
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _finish_reason(self, end: End) -> str:
        chose_to_call = end.has_calls and not self._body.names_one_tool
        return "tool_calls" if end.finish == "stop" and chose_to_call else end.finish

    def _logprobs(self, piece: OutputDelta) -> Json:
        def entry(token: int, value: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._spelt(token), "logprob": value, "bytes": data}

        content = [
            entry(token, logprobs.chosen) | {"top_logprobs": [entry(*one) for one in logprobs.top]}
            for token, logprobs in zip(piece.tokens, piece.logprobs, strict=True)
        ]
        return {"content": content}


def _calls(events: list[Event]) -> dict[int, Json]:
    """By their indexes. Only one that starts among these events has its id and name."""
    parts: dict[int, list[CallStart | Arguments]] = {}
    for event in events:
        if isinstance(event, CallStart | Arguments):
            parts.setdefault(event.index, []).append(event)
    return {index: _call(own) for index, own in parts.items()}


def _call(parts: list[CallStart | Arguments]) -> Json:
    first = parts[0]
    type, key = ("custom", "input") if first.is_custom else ("function", "arguments")
    written = {key: "".join(part.text for part in parts if isinstance(part, Arguments))}
    if isinstance(first, Arguments):
        return {type: written}
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": type,
        type: {"name": first.name} | written,
    }

"""OpenAI's reply objects."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from kvferry.chat.said import CallPart, Said
from kvferry.gateway.answer import Piece
from kvferry.gateway.bodies import Body, ChatBody, Json, NamedChoice
from kvferry.tokenizer.tokenizer import Tokenizer


class Format(ABC):
    _whole_object: str
    _chunk_object: str

    def __init__(self, id: str, model: str, body: Body, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._head = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, pieces: list[Piece], usage: Json) -> Json:
        joined: dict[int, Piece] = {}
        for piece in pieces:
            joined.setdefault(piece.index, _empty(piece.index)).add(piece)
        choices = [self._choice(self._all(p.said), p) for _, p in sorted(joined.items())]
        return {**self._head, "object": self._whole_object, "choices": choices, "usage": usage}

    def opening(self) -> list[Json]:
        return []

    def chunks(self, pieces: list[Piece]) -> list[Json]:
        return [
            self._chunk([self._choice(self._delta(piece.said), piece)])
            for piece in pieces
            if piece.said or piece.finish or piece.logprobs or self._body.return_token_ids
        ]

    def closing(self, usage: Json) -> list[Json]:
        return [self._chunk([], usage)] if self._body.include_usage else []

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

    def _chunk(self, choices: list[Any], usage: Json | None = None) -> Json:
        chunk = {**self._head, "object": self._chunk_object, "choices": choices}
        if self._body.include_usage:
            chunk["usage"] = usage
        return chunk


class TextFormat(Format):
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


class ChatFormat(Format):
    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(role, _empty(index))]) for index in range(self._body.n)]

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


def _empty(index: int) -> Piece:
    return Piece(index, Said(), [], [], [])


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

"""OpenAI's reply objects."""

import time
from typing import Any

from kvferry.gateway.answer import Piece
from kvferry.gateway.bodies import Body, ChatBody


class Format:
    def __init__(self, id: str, model: str, body: Body) -> None:
        self._is_chat = isinstance(body, ChatBody)
        self._body = body
        self._head = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, pieces: list[Piece], usage: dict[str, Any]) -> dict[str, Any]:
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.tokens]
        message = {"role": "assistant", "content": text}
        content = {"message": message} if self._is_chat else {"text": text}
        return {
            **self._head,
            "object": "chat.completion" if self._is_chat else "text_completion",
            "choices": [self._choice(content, Piece(text, tokens, pieces[-1].finish))],
            "usage": usage,
        }

    def opening(self) -> list[dict[str, Any]]:
        if not self._is_chat:
            return []
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(role, Piece("", [], None))])]

    def chunks(self, pieces: list[Piece]) -> list[dict[str, Any]]:
        return [
            self._chunk([self._choice(self._delta(piece.text), piece)])
            for piece in pieces
            if piece.text or piece.finish or self._body.return_token_ids
        ]

    def closing(self, usage: dict[str, Any]) -> list[dict[str, Any]]:
        return [self._chunk([], usage)] if self._body.include_usage else []

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}} if self._is_chat else {"text": text}

    def _choice(self, content: dict[str, Any], piece: Piece) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _chunk(self, choices: list[Any], usage: dict[str, Any] | None = None) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = {**self._head, "object": kind, "choices": choices}
        if self._body.include_usage:
            chunk["usage"] = usage
        return chunk

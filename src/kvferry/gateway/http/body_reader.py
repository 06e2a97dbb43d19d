"""Reading what a client sends, within limits."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.settings import GatewaySettings

T = TypeVar("T")

LARGE_BYTES = 64 << 10
MOST_DEPTH = 128
MOST_CONTAINERS = 1 << 18
"""Decoding JSON stalls every stream, and arrays and objects cost the most for their bytes."""
MOST_STRINGS = 1 << 18

_NULL = msgspec.Raw(b"null")
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_IDS = msgspec.json.Decoder(list[int])
_LIST_OF_LISTS = re.compile(rb"\[\s*\[")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f][0-9a-f]{2})"
    rb"|(?<!\\ud[89ab][0-9a-f]{2}\\ud)[c-f][0-9a-f]{2})",
    re.IGNORECASE,
)


class BodyReader:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._held_bytes = 0
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """A large body counts against `max_intake_bytes` until the block ends."""
        body, counted = bytearray(), 0
        self._check_size(declared := int(request.headers.get("content-length", 0)))
        if declared >= LARGE_BYTES:
            self._check_total(self._held_bytes + declared, declared)
        try:
            async for part in request.stream():
                body += part
                if len(body) >= LARGE_BYTES:
                    self._held_bytes += len(body) - counted
                    counted = len(body)
                    self._check_total(self._held_bytes, counted)
                    async with self._turn:  # One part a turn of the loop, among all bodies.
                        await asyncio.sleep(0)
                self._check_size(len(body))
            yield body
        except ClientDisconnect:
            raise ApiError(400, "The client left before its body was complete.") from None
        finally:
            self._held_bytes -= counted

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Stored input that a request refers to counts as a body does."""
        counted = size if size >= LARGE_BYTES else 0
        self._check_total(counted and self._held_bytes + counted, counted)
        self._held_bytes += counted
        try:
            yield
        finally:
            self._held_bytes -= counted

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"The body is over {limit} bytes (--max-body-bytes).")

    def _check_total(self, held: int, own: int) -> None:
        if held > max(own, limit := self._settings.max_intake_bytes):
            message = f"Over {limit} bytes of large requests are being read (--max-intake-bytes)."
            raise ApiError(503, message, code="intake_full")


def decode(body: bytes | bytearray) -> dict[str, Any]:
    """The body's JSON object, without its nulls: clients send null for a field left out."""
    content = _decode_body(body, _OBJECT)
    return {name: value for name, value in content.items() if value is not None}


class FieldSplitter:
    """Decodes a body field by field, since no stream moves during one call of the decoder."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)
        fields = [(name, msgspec.Raw, _NULL) for name in self._names]
        self._decoder = msgspec.json.Decoder(msgspec.defstruct("Fields", fields))

    def split(self, body: bytes | bytearray) -> dict[str, msgspec.Raw]:
        """The known fields that the body has and that aren't null, still encoded."""
        values = msgspec.structs.astuple(_decode_body(body, self._decoder))
        named = zip(self._names, values, strict=True)
        return {name: raw for name, raw in named if raw is not _NULL and raw != _NULL}


def decode_field(raw: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body isn't valid JSON: {error}") from None


def decode_id_lists(raw: msgspec.Raw) -> list[list[int]] | None:
    """Decode a list of lists of token ids, one list at a time. Returns None for other JSON."""
    if not _LIST_OF_LISTS.match(raw):
        return None
    *lists, rest, _ = bytes(raw).split(b"]")
    with suppress(msgspec.DecodeError):
        return None if rest.strip() else [_IDS.decode(one.lstrip()[1:] + b"]") for one in lists]
    return None


def _decode_body(body: bytes | bytearray, decoder: Any) -> Any:
    if len(body) > 2 * MOST_DEPTH:
        check_structure("The body", [body])
    try:
        return decoder.decode(body or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if str(error).startswith("Expected `object`"):
            raise ApiError(400, "The body must be a JSON object.") from None
        _check_surrogates(body)
        raise ApiError(400, f"The body isn't valid JSON: {error}") from None


def parse(content: dict[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`", "").partition(" - at $.")
        named = re.search(r"field (\w+)$", problem)
        param = path or (named[1] if named else None)
        message = f"Invalid {path}: {problem}." if path else f"{problem}."
        raise ApiError(400, message, param=param) from None


def check_structure(what: str, texts: Iterable[bytes | bytearray]) -> None:
    """Limit JSON's size and depth before decoding it. Invalid JSON is left to the decoder."""
    containers = strings = 0
    for text in texts:
        has_escapes = b"\\" in text
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if has_escapes else text
        if (strings := strings + unescaped.count(b'"') // 2) > MOST_STRINGS:
            raise ApiError(400, f"{what} has over {MOST_STRINGS} strings and keys.")
        brackets = _brackets(unescaped)
        if (containers := containers + brackets.count(b"[")) > MOST_CONTAINERS:
            raise ApiError(400, f"{what} has over {MOST_CONTAINERS} arrays and objects.")
        depth = 0
        for bracket in brackets[: 2 * MOST_CONTAINERS]:
            depth += 1 if bracket == ord("[") else -1
            if depth > MOST_DEPTH:
                raise ApiError(400, f"{what} is nested over {MOST_DEPTH} levels deep.")


def _check_surrogates(body: bytes | bytearray) -> None:
    """The decoder calls a body with a lone surrogate truncated, which misleads."""
    # An escaped backslash starts no escape. Its replacement keeps the offsets.
    if lone := _LONE_SURROGATE.search(body.replace(b"\\\\", b"__")):
        message = (
            f"The body has the lone surrogate {lone[0].decode()} at byte {lone.start()}. That is "
            "half of a character, typically from text that was cut in the middle of an emoji. "
            "Remove it, or cut the text between characters."
        )
        raise ApiError(400, message)


def _brackets(unescaped: bytes | bytearray) -> bytes:
    """The brackets outside strings, all made square."""
    marks = bytes(unescaped.translate(_AS_ARRAYS, _ALL_BUT_STRUCTURE).replace(b'""', b""))
    # Two quotes side by side were removed together, so the rest still open and close by turns.
    return b"".join(marks.split(b'"', 2 * MOST_STRINGS)[::2])

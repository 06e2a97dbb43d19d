"""Reads a server's streamed answer, in any dialect."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from kvferry.engines.http import Http, event_payloads
from kvferry.engines.remote.dialects import Json, OpenAi, StreamEvent
from kvferry.protocol.errors import EngineError

_UNREADABLE = (LookupError, TypeError, AttributeError, ValueError, msgspec.ValidationError)


async def read_events(
    http: Http, dialect: OpenAi, body: Json, when_sent: Callable[[], None] | None = None
) -> AsyncGenerator[StreamEvent, None]:
    """Yields events up to the one that finishes, or up to the usage if `body` asks for that."""
    has_finished = False
    request = http.request(dialect.path, body | {"stream": True}, when_sent, dialect.job.trace)
    try:
        async with request as response, aclosing(event_payloads(response)) as payloads:
            async for payload in payloads:
                raw = http.decode_event(payload)
                yield (event := _read(http, dialect, raw))
                has_finished |= bool(event.finish)
                if has_finished and ("stream_options" not in body or raw.get("usage")):
                    return
    except EngineError:
        if not has_finished:
            raise
    if not has_finished:
        raise EngineError(f"{http.name} ended a stream without finishing it.")


def _read(http: Http, dialect: OpenAi, raw: Json) -> StreamEvent:
    try:
        event = dialect.read(raw)
        fields = event.tokens, event.text, event.cached_tokens
        msgspec.convert(fields, tuple[list[int] | None, str, int | None])
    except _UNREADABLE as error:
        why = f"{http.name} sent an event in a form that kvferry can't read ({error!r})."
        raise EngineError(why) from None
    return event

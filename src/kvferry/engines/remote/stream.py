"""Reading a server's answer."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec

from kvferry.engines.http import Http
from kvferry.engines.remote.dialects import Json, OpenAi, StreamEvent
from kvferry.protocol.errors import EngineError

_UNREADABLE = (LookupError, TypeError, AttributeError, ValueError, msgspec.ValidationError)


async def read_events(
    http: Http, dialect: OpenAi, body: Json, when_sent: Callable[[], None] | None = None
) -> AsyncGenerator[StreamEvent, None]:
    """Up to the one that has a finish, or beyond it if the usage was asked for."""
    has_finished = False
    stream = http.events(dialect.path, body | {"stream": True}, when_sent, dialect.job.trace)
    try:
        async with aclosing(stream) as events:
            async for raw in events:
                yield (event := _read(http, dialect, raw))
                has_finished |= bool(event.finish)
                if has_finished and ("stream_options" not in body or raw.get("usage")):
                    return
    except EngineError:
        if not has_finished:
            raise
    if not has_finished:
        raise EngineError(f"{http.name} ended a stream without finishing it.")


async def read_stream(
    http: Http, dialect: OpenAi, body: Json, take: Callable[[StreamEvent], None]
) -> None:
    async with aclosing(read_events(http, dialect, body)) as events:
        async for event in events:
            take(event)


def _read(http: Http, dialect: OpenAi, raw: Json) -> StreamEvent:
    try:
        event = dialect.read(raw)
        fields = event.tokens, event.text, event.cached_tokens
        msgspec.convert(fields, tuple[list[int] | None, str, int | None])
    except _UNREADABLE as error:
        why = f"{http.name} sent an event in a form that kvferry can't read ({error!r})."
        raise EngineError(why) from None
    return event

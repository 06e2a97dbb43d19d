"""Reading a server's answer."""

from collections.abc import Callable
from contextlib import aclosing

import msgspec

from kvferry.engines.http import Http
from kvferry.engines.remote.dialects import Event, Json, OpenAi
from kvferry.protocol.errors import EngineError


async def read_stream(
    http: Http,
    dialect: OpenAi,
    body: Json,
    take: Callable[[Event], None],
    when_sent: Callable[[], None] | None = None,
) -> None:
    """Return after the event that has a finish."""
    async with aclosing(http.events(dialect.path, body | {"stream": True}, when_sent)) as events:
        async for raw in events:
            try:
                event = dialect.read(raw)
                msgspec.convert((event.tokens, event.text), tuple[list[int] | None, str])
            except (
                LookupError,
                TypeError,
                AttributeError,
                ValueError,
                msgspec.ValidationError,
            ) as error:
                why = f"{http.name} sent an event in a form that kvferry can't read ({error!r})."
                raise EngineError(why) from None
            take(event)
            if event.finish:
                return
    raise EngineError(f"{http.name} ended a stream without finishing it.")

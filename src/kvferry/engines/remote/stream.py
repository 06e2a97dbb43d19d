"""Reading a server's answer."""

from collections.abc import Callable
from contextlib import aclosing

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
            except (KeyError, TypeError, AttributeError) as error:
                why = f"{http.name} sent an event that {type(dialect).__name__} wouldn't: {error!r}"
                raise EngineError(why) from None
            take(event)
            if event.finish:
                return
    raise EngineError(f"{http.name} ended a stream without finishing it.")

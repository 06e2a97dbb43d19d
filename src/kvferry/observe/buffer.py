"""Batches events on their way from a role to the supervisor."""

import asyncio
from collections.abc import Callable
from functools import reduce
from operator import or_

import msgspec

from kvferry.protocol.events import Event

_GATHER_S = 0.1

encode = msgspec.msgpack.Encoder().encode
decode: Callable[[bytes | bytearray], list[Event]] = msgspec.msgpack.Decoder(
    list[reduce(or_, Event.__subclasses__())]  # type: ignore[misc]
).decode


class EventBuffer:
    """Reporting is an append, so it costs a step loop next to nothing."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._events: list[Event] = []

    def report(self, event: Event) -> None:
        if not self._events:
            asyncio.get_running_loop().call_later(_GATHER_S, self.flush)
        self._events.append(event)

    def flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self._send(encode(events))

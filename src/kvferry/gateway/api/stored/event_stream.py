"""Sending a background response's events from the store, so that none is ever taken back."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry.gateway.api.adapter import named_event
from kvferry.gateway.api.reply_writer import stream_head
from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from kvferry.gateway.api.stored.records import ENTRIES_PER_READ, LogEntry, SnapshotHead
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.response_store.backend import ResponseStore
from kvferry.gateway.response_store.client import ResponseStoreClient

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.025, 0.25


class LogReader:
    """A client's place in the log of a response."""

    def __init__(self, id: str, owner: str, starting_after: int) -> None:
        self.is_over = False
        self.is_behind = False
        self._id = id
        self._owner = owner
        self._first_event = starting_after + 1
        self._next_event = 0
        self._entries = 0

    def read(self, store: ResponseStore) -> bytes:
        if not (page := store.read_log(self._id, self._owner, self._entries, ENTRIES_PER_READ)):
            raise not_found(self._id)
        events = []
        for entry in map(LogEntry.decode, page.entries):
            events += entry.events_from(self._first_event)
            self._next_event, self.is_over = entry.next_event, entry.is_last
        self._entries += len(page.entries)
        self.is_behind = len(page.entries) == ENTRIES_PER_READ
        if not (page.is_running or self.is_behind or self.is_over):
            self.is_over = True
            if self._next_event >= self._first_event:
                events.append(self._last_event(store))
        return b"".join(events)

    def _last_event(self, store: ResponseStore) -> bytes:
        """For a response that was ended from outside. The API has no event for a cancellation."""
        if not (found := store.get(self._id, self._owner)):
            raise not_found(self._id)
        has_failed = SnapshotHead.decode(found.snapshot).status == "failed"
        kind = "response.failed" if has_failed else "response.incomplete"
        response = msgspec.Raw(found.snapshot)
        event = {"type": kind, "sequence_number": self._next_event, "response": response}
        return named_event(kind, event)


class StoredEventStream(Response):
    """If it can't go on, it breaks the connection, and so tells its client to rejoin."""

    def __init__(
        self,
        reader: LogReader,
        store: ResponseStoreClient,
        must_leave: Callable[[], bool],
        keep_alive_s: float,
    ) -> None:
        self._reader = reader
        self._store = store
        self._must_leave = must_leave
        self._keep_alive_s = keep_alive_s
        self._is_lost = False
        self._woken = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HttpConnection.of(scope)
        connection.attach(self)
        try:
            await send(stream_head(ResponsesAdapter.stream_media_type))
            with suppress(ApiError):
                await self._send_events(connection)
            if self._reader.is_over:
                await send({"type": "http.response.body", "body": b""})
                return
            connection.writer.close()
            while not self._is_lost:
                await self._wait(None)
        finally:
            connection.attach(None)

    def on_writable(self) -> None:
        self._woken.set()

    def on_lost(self) -> None:
        self._is_lost = True
        self._woken.set()

    async def _send_events(self, connection: HttpConnection) -> None:
        reader, poll_s, written_at = self._reader, _SHORTEST_POLL_S, time.monotonic()
        while not (reader.is_over or self._is_lost):
            if connection.is_backed_up:
                await self._wait(None)
                continue
            is_last_read = self._must_leave()
            data = await self._store.call(reader.read)
            poll_s = _SHORTEST_POLL_S if data else min(1.5 * poll_s, _LONGEST_POLL_S)
            if data or time.monotonic() - written_at >= self._keep_alive_s:
                connection.write_chunk(data or ResponsesAdapter.keep_alive)
                written_at = time.monotonic()
            if not (reader.is_behind or reader.is_over):
                if is_last_read:
                    return
                await self._wait(poll_s)

    async def _wait(self, limit_s: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await self._woken.wait()
        self._woken.clear()


def not_found(id: str) -> ApiError:
    message = f"No response {id[:100]!r} is stored. It may have expired or been deleted."
    return ApiError(404, message, code="not_found")

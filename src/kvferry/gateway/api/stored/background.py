"""Running one background response: its tokens and events go to the store, and nowhere else."""

import asyncio
from collections.abc import Callable

from msgspec.json import encode

from kvferry.gateway.api.responses.encoder import ResponseEncoder
from kvferry.gateway.api.stored.records import LogEnd, LogEntry, last_of, split_events
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.output_processor import OutputDelta
from kvferry.gateway.response_store.backend import ResponseStore
from kvferry.gateway.response_store.client import STORE_FULL, ResponseStoreClient
from kvferry.protocol.errors import Failure

_WRITE_INTERVAL_S = 0.025
_RETRY_S = 0.25
_STOPPED = Failure("cancelled", "It was cancelled, or another gateway has taken it over.")


class BackgroundResponse:
    """After a takeover, the encoder makes all events again, and the stored ones are skipped."""

    def __init__(
        self,
        id: str,
        epoch: int,
        generation: Generation,
        encoder: ResponseEncoder,
        store: ResponseStoreClient,
        stored: LogEnd,
    ) -> None:
        self._id = id
        self._epoch = epoch
        self._generation = generation
        self._encoder = encoder
        self._store = store
        self._stored = stored
        self._tokens_read = 0

    async def run(self) -> None:
        """Until it has ended or is no longer held. Raises `ApiError` if it can't store its end."""
        generation, updated = self._generation, asyncio.Event()
        try:
            generation.start(updated.set)
            is_held = await self._append(self._encoder.stream_start())
            generation.notify()
            while is_held:
                await updated.wait()
                updated.clear()
                events = self._encode(generation.read())
                if generation.is_over:
                    await self._finish(events)
                    return
                is_held = await self._append(events)
        finally:
            generation.end(generation.failure or _STOPPED)

    def _encode(self, deltas: list[OutputDelta]) -> bytes:
        events, stored = [], self._stored
        for delta in deltas:
            events.append(self._encoder.chunks([delta]))
            if not delta.end:
                self._tokens_read += 1
                is_replayed = self._tokens_read == stored.tokens
                if is_replayed and self._encoder.sequence_number != stored.events:
                    raise ApiError(503, "Its stored tokens no longer give its stored events.")
        return b"".join(events)

    def _entry(self, events: bytes) -> LogEntry:
        stored, next_event = self._stored, self._encoder.sequence_number
        new = last_of(split_events(events), next_event - stored.events)
        state, tokens = (
            self._generation.processors[0].state,
            slice(stored.tokens, self._tokens_read),
        )
        return LogEntry.of(state, tokens, next_event, new)

    async def _append(self, events: bytes) -> bool:
        entry, stored = self._entry(events), self._stored
        if not (entry.events or entry.tokens):
            return True
        data = entry.encode()
        if not await self._write(lambda s: s.append(self._id, self._epoch, stored.entries, data)):
            return False
        tokens = stored.tokens + len(entry.tokens)
        self._stored = LogEnd(stored.entries + 1, entry.next_event, tokens)
        await asyncio.sleep(_WRITE_INTERVAL_S)
        return True

    async def _finish(self, events: bytes) -> None:
        encoder, failure = self._encoder, self._generation.failure
        if failure and encoder.sequence_number < self._stored.events:
            raise ApiError.of(failure)
        events += encoder.stream_error(ApiError.of(failure)) if failure else encoder.stream_end()
        response, entry = encoder.response(), self._entry(events)
        entry.is_last = True
        parts = encode(response), b"" if failure else encode(response.output), entry.encode()
        await self._write(lambda store: store.finish(self._id, self._epoch, *parts))

    async def _write(self, write: Callable[[ResponseStore], bool]) -> bool:
        """While the store is down, the tokens wait in the request's state."""
        while True:
            try:
                return await self._store.call(write, "logs")
            except ApiError as error:
                if error.code == STORE_FULL:
                    raise
            await asyncio.sleep(_RETRY_S)

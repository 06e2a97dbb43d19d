"""The reply of a stored response whose client waits for it."""

import time
from contextlib import suppress

from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from kvferry.gateway.api.reply_writer import ReplyWriter
from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from kvferry.gateway.api.stored.holder import LeaseHolder
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.memory_limiter import MemoryLimiter
from kvferry.gateway.response_store.backend import FIRST_EPOCH
from kvferry.gateway.response_store.client import ResponseStoreClient


class StoredReplyWriter(ReplyWriter):
    """Its client sees it complete only once the store has it."""

    _adapter: ResponsesAdapter

    def __init__(
        self,
        generation: Generation,
        adapter: ResponsesAdapter,
        memory: MemoryLimiter,
        keep_alive_s: float,
        *,
        id: str,
        owner: str,
        store: ResponseStoreClient,
        holder: LeaseHolder,
    ) -> None:
        super().__init__(generation, adapter, memory, keep_alive_s)
        self._id = id
        self._owner = owner
        self._store = store
        self._holder = holder
        self._is_stored = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._holder.holding(self._id, FIRST_EPOCH):
            try:
                await super().__call__(scope, receive, send)
            finally:
                if not self._is_stored:
                    with suppress(ApiError):  # If the store is down, the lease lapses.
                        await self._give_up()

    async def _before_end(self) -> ApiError | None:
        self._adapter.completed_at = int(time.time())
        response = self._adapter.response()
        try:
            self._is_stored = await self._store.call(
                lambda store: store.finish(
                    self._id, FIRST_EPOCH, encode(response), encode(response.output), b""
                )
            )
        except ApiError as error:
            return error
        message = "The response can't be stored: it was deleted, or its lease has lapsed."
        return None if self._is_stored else ApiError(503, message, code="response_lost")

    async def _give_up(self) -> None:
        if not (self._adapter.is_stream and self._adapter.sequence_number):  # Nobody has its id.
            await self._store.call(lambda store: store.delete(self._id, self._owner))
            return
        failure = self._generation.failure
        is_cancelled = failure and failure.code == "cancelled"
        response = self._adapter.response("cancelled" if is_cancelled else "failed")
        response.error = None if is_cancelled else response.error
        await self._store.call(
            lambda s: s.finish(self._id, FIRST_EPOCH, encode(response), b"", b"")
        )

"""Calling the response store from the event loop, which never waits for it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.response_store.backend import (
    TIMEOUT_S,
    ResponseStore,
    ResponseStoreError,
    StoreFullError,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Pool = Literal["clients", "logs", "leases"]
"""Each has its own threads, so that neither a client nor a lease waits behind tokens."""

STORE_FULL = "response_store_full"
_THREADS: dict[Pool, int] = {"clients": 4, "logs": 1, "leases": 1}


class ResponseStoreClient:
    def __init__(self, open_store: Callable[[], ResponseStore]) -> None:
        self._open_store = open_store
        self._idle: deque[ResponseStore] = deque()
        self._pools = {
            pool: ThreadPoolExecutor(count, f"response-store-{pool}")
            for pool, count in _THREADS.items()
        }
        self._is_failing = False

    async def call(self, work: Callable[[ResponseStore], T], pool: Pool = "clients") -> T:
        """A store that is down or full raises a 503. A write may have happened even so."""
        try:
            async with asyncio.timeout(2 * TIMEOUT_S):
                result = await asyncio.wrap_future(self._pools[pool].submit(self._do, work))
        except StoreFullError as error:
            raise _unusable(str(error), STORE_FULL) from None
        except (ResponseStoreError, TimeoutError) as error:
            why = str(error) or "it doesn't answer"
            if not self._is_failing:
                log.warning("The response store can't be used: %s", why)
            self._is_failing = True
            raise _unusable(why, "response_store_unavailable") from None
        if self._is_failing and pool != "leases":  # A store that refuses writes may still be read.
            log.info("The response store works again")
            self._is_failing = False
        return result

    def close(self) -> None:
        for threads in self._pools.values():
            threads.shutdown(wait=False, cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def _do(self, work: Callable[[ResponseStore], T]) -> T:
        try:
            store = self._idle.pop()
        except IndexError:
            store = self._open_store()
        try:
            return work(store)
        finally:
            self._idle.append(store)


def _unusable(why: str, code: str) -> ApiError:
    message = f'The response store can\'t be used: {why}. A request with "store": false needs none.'
    return ApiError(503, message, code=code)

"""The connection to a store: calls run in threads with a deadline, and it reconnects."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

from kvferry.kv.store.backend import RefusedError, Store, StoreError
from kvferry.kv.store.registry import connect, describe
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.store.values import name_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_CALLS_AT_ONCE = 4
_PROBE_S = 1.0
_NO_VALUE = name_of(b"", 0)


class StoreSession:
    def __init__(self, settings: StoreSettings) -> None:
        self.has_tried = asyncio.Event()
        self._settings = settings
        self._name = describe(str(settings.kv_store))
        self._store: Store | None = None
        self._call_slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._threads = ThreadPoolExecutor(2 * _CALLS_AT_ONCE, "store")
        self._failure: str | None = None
        self._refusal: str | None = None

    @property
    def is_up(self) -> bool:
        return self._store is not None

    async def run(self) -> NoReturn:
        """Keeps connected. It probes while idle too, so that no request finds the store dead."""
        while True:
            try:
                if self._store:
                    await self.call(lambda store: store.touch([_NO_VALUE]))
                else:
                    self._store = await asyncio.to_thread(connect, self._settings)
                    log.info("Using the KV store at %s", self._name)
                    self._failure = None
            except Exception as error:  # noqa: BLE001 - nothing in a cache may end the instance
                self._log_failure(_cause(error))
            self.has_tried.set()
            await asyncio.sleep(_PROBE_S)

    async def call(self, work: Callable[[Store], T]) -> T:
        """Raises `StoreError`: at once, while the store is down."""
        limit_s = self._settings.kv_store_timeout_s
        async with self._call_slots:
            if not (store := self._store):
                raise StoreError(self._failure)
            try:
                async with asyncio.timeout(limit_s):
                    return await asyncio.wrap_future(self._threads.submit(work, store))
            except RefusedError as error:
                if str(error) != self._refusal:
                    self._refusal = str(error)
                    log.warning("The KV store at %s refuses some calls: %s", self._name, error)
                raise
            except TimeoutError:
                why = f"no answer in {limit_s:g} s (--kv-store-timeout-s)"
            except Exception as error:  # noqa: BLE001
                why = _cause(error)
        if self._store is store:
            self._store = None
            store.close()
            self._log_failure(why)
        raise StoreError(why)

    def _log_failure(self, why: str) -> None:
        if not self._failure:
            log.warning(
                "Going on without the KV store at %s, until it answers: %s", self._name, why
            )
        self._failure = why


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else repr(error)

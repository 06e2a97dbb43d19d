"""The responses that this gateway holds: renewing their leases, taking over, and handing over."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from kvferry.gateway.api.serving import Caller, GenerationRoutes
from kvferry.gateway.api.stored.background import BackgroundResponse
from kvferry.gateway.api.stored.owners import Owners
from kvferry.gateway.api.stored.records import StoredJob, failed, read_progress
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.request_host import Gateway
from kvferry.gateway.response_store.backend import Claim
from kvferry.gateway.response_store.client import ResponseStoreClient

log = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 4
_LONGEST_PERIOD_S = 0.5
"""A cancellation at another gateway, or a handover, is noticed within this time."""
_MOST_CRASHES = 5
_MOST_RESUMING = 4
"""So that the gateways share the responses of one that died."""
_RETRIED_CODES = ("not_ready", "intake_full", "memory_full", "response_store_unavailable")


class LeaseHolder:
    def __init__(
        self,
        gateway: Gateway,
        serving: GenerationRoutes,
        store: ResponseStoreClient,
        owners: Owners,
        lease_s: float,
    ) -> None:
        self._gateway = gateway
        self._serving = serving
        self._store = store
        self._owners = owners
        self._period_s = min(lease_s / _RENEWALS_PER_LEASE, _LONGEST_PERIOD_S)
        self._epochs: dict[str, int] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._resuming = asyncio.Semaphore(_MOST_RESUMING)

    async def run(self) -> None:
        """Until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._repeat(self._renew))
                tasks.create_task(self._repeat(self._claim))
        finally:
            for task in self._tasks.values():
                task.cancel()
            self._store.close()

    @contextmanager
    def holding(self, id: str, epoch: int) -> Iterator[None]:
        self._epochs[id] = epoch
        try:
            yield
        finally:
            del self._epochs[id]

    def runs(self, id: str) -> bool:
        return id in self._tasks

    def start(
        self, id: str, epoch: int, snapshot: bytes, run: Callable[[], Coroutine[Any, Any, None]]
    ) -> asyncio.Task[None]:
        """Hold a response in the background, for as long as `run` takes."""
        self._tasks[id] = task = asyncio.create_task(self._hold(id, epoch, snapshot, run))
        self._epochs[id] = epoch
        task.add_done_callback(lambda _: (self._tasks.pop(id), self._epochs.pop(id)))
        return task

    async def stop(self, id: str) -> None:
        """Stop running a background response, if it runs here. The store isn't told."""
        if task := self._tasks.get(id):
            task.cancel()
            await asyncio.wait([task])

    async def hand_over(self) -> None:
        leases = {id: self._epochs[id] for id in self._tasks}
        await asyncio.gather(*map(self.stop, leases))
        for id in leases:
            self._gateway.forget(id)
        with suppress(ApiError):  # The leases lapse instead.
            for id, epoch in leases.items():
                await self._release(id, epoch)

    @property
    def _fingerprints(self) -> list[str]:
        return [pool.fingerprint for pool in self._serving.models.versions]

    async def _repeat(self, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                with suppress(ApiError):  # The store is down, and its client has logged that.
                    await step()
            except Exception:  # A damaged record mustn't end every gateway that reads it.
                log.exception("Keeping the leases of stored responses failed")
            await asyncio.sleep(self._period_s)

    async def _renew(self) -> None:
        if leases := dict(self._epochs):
            for id in await self._store.call(lambda store: store.renew(leases), "leases"):
                if self._epochs.get(id) == leases[id]:
                    await self.stop(id)

    async def _claim(self) -> None:
        await self._renew()  # After an outage, its own leases have lapsed too.
        await self._store.call(lambda store: store.expire(), "leases")
        while not self._gateway.unready_because:
            claim = await self._store.call(lambda store: store.claim(self._fingerprints), "leases")
            if not claim:
                return
            await self._take(claim)
            async with self._resuming:  # Claim no more than can be prepared now.
                pass

    async def _take(self, claim: Claim) -> None:
        await self.stop(claim.id)  # This gateway may be the one that was silent.
        if self._gateway.is_closing:
            await self._release(claim.id, claim.epoch)
        elif why := self._why_lost(claim):
            await self._fail(claim.id, claim.epoch, claim.snapshot, why)
        else:
            self.start(claim.id, claim.epoch, claim.snapshot, lambda: self._resume(claim))
            await asyncio.sleep(0)

    def _why_lost(self, claim: Claim) -> str | None:
        if not claim.job:
            return "Its gateway was lost. Only a background response outlives its gateway."
        if claim.fingerprint not in self._fingerprints:
            return "It was begun with another model, and no gateway serves that one any more."
        if claim.crashes >= _MOST_CRASHES:
            return f"{claim.crashes} gateways in a row were lost while running this response."
        return None

    async def _resume(self, claim: Claim) -> None:
        id, serving = claim.id, self._serving
        async with self._resuming:
            job = await asyncio.to_thread(StoredJob.decode, claim.job)
            progress, stored = await self._store.call(lambda s: read_progress(s, id, claim.owner))
            caller = Caller(id, await self._owners.identity(claim.owner), None, claim.fingerprint)
            prepared = await serving.prepare(ResponsesAdapter, caller, job.parse, len(job.chat))
            # The last holder may still wake and speak to the scheduler, so this needs its own id.
            prepared.requests[0] = job.restore(
                prepared.requests[0], f"{id}.{claim.epoch}", progress
            )
        generation, encoder = serving.generation(ResponsesAdapter, prepared)
        response = BackgroundResponse(id, claim.epoch, generation, encoder, self._store, stored)
        del job, progress
        serving.memory.admit(generation)
        log.info("Continuing %s from token %d", id, stored.tokens)
        try:
            await response.run()
        finally:
            serving.memory.release(generation)

    async def _hold(
        self, id: str, epoch: int, snapshot: bytes, run: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        with suppress(ApiError):  # If the store is down, the lease lapses.
            try:
                await run()
            except ApiError as error:
                if error.code not in _RETRIED_CODES:
                    await self._fail(id, epoch, snapshot, str(error))
                    return
                await asyncio.sleep(_LONGEST_PERIOD_S)
                await self._release(id, epoch)
            except Exception:
                log.exception("The background response %s failed", id)
                await self._fail(id, epoch, snapshot, "The server failed. Its log has the cause.")

    async def _release(self, id: str, epoch: int) -> None:
        await self._store.call(lambda store: store.release(id, epoch), "leases")

    async def _fail(self, id: str, epoch: int, snapshot: bytes, why: str) -> None:
        await self._store.call(lambda s: s.finish(id, epoch, failed(snapshot, why), b"", b""))

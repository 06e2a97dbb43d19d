"""Talking to one of a soak's servers."""

import asyncio
from collections import Counter
from contextlib import aclosing
from typing import Any, Protocol

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from kvferry.bench.soak.answers import Received
from kvferry.bench.soak.mix import PlannedRequest
from kvferry.bench.soak.verdict import STUCK_S
from kvferry.cli.api_client import FAILURES, ApiClient, HttpStatusError, describe
from kvferry.protocol.errors import CommandError


class AdminCallError(CommandError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class ClusterClient(Protocol):
    async def send(self, request: PlannedRequest) -> Received: ...

    async def get(self, route: str) -> Any: ...

    async def post(self, route: str, body: dict[str, Any], may_refuse: bool = False) -> bool: ...


class SoakClient:
    def __init__(self, client: ApiClient, stuck_s: float = STUCK_S) -> None:
        self._client = client
        self._stuck_s = stuck_s

    async def send(self, request: PlannedRequest) -> Received:
        got = Received()
        limit, patience = asyncio.timeout(self._stuck_s), asyncio.timeout(request.patience_s)
        try:
            async with limit, patience:
                await self._receive(request, got, patience)
        except FAILURES as error:
            if patience.expired():
                got.ending = "dropped"
            elif limit.expired():
                got.ending, got.error = "stuck", f"it had {got.tokens} tokens"
            else:
                got.ending, got.error = "failed", describe(error)
        return got

    async def get(self, route: str) -> Any:
        return msgspec.json.decode(await self._read_in_time(f"/admin/{route}"))

    async def post(self, route: str, body: dict[str, Any], may_refuse: bool = False) -> bool:
        """Returns False if the server refused, as `may_refuse` allows."""
        return bool(await self._read_in_time(f"/admin/{route}", body, may_refuse))

    async def metrics(self) -> Counter[tuple[str, ...]]:
        """Each sample's value, by its name and then its labels, in the order of their names."""
        text, found = (await self._read_in_time("/metrics")).decode(), Counter[tuple[str, ...]]()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = (value for _, value in sorted(sample.labels.items()))
                found[sample.name.removeprefix("kvferry_"), *labels] = int(sample.value)
        return found

    async def _receive(
        self, request: PlannedRequest, got: Received, patience: asyncio.Timeout
    ) -> None:
        if not request.body.get("stream"):
            got.take(await self._client.call(request.route, request.body))
            return
        async with aclosing(self._client.stream(request.route, request.body)) as chunks:
            async for chunk in chunks:
                got.take(chunk)
                if got.tokens and patience.when() and not patience.expired():
                    patience.reschedule(None)
                if request.leaves_after_tokens and got.tokens >= request.leaves_after_tokens:
                    got.ending = "dropped"
                    return

    async def _read_in_time(self, path: str, body: Any = None, may_refuse: bool = False) -> bytes:
        failed = f"{'GET' if body is None else 'POST'} {path} failed."
        try:
            async with asyncio.timeout(self._stuck_s):
                return await self._client.read(path, body)
        except TimeoutError:
            raise CommandError(f"{failed} It had no reply within {self._stuck_s:g} s.") from None
        except FAILURES as error:
            status = error.status if isinstance(error, HttpStatusError) else None
            if may_refuse and status == 409:
                return b""
            raise AdminCallError(f"{failed} {describe(error)}", status) from None

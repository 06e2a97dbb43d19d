"""Talking to one of a soak's servers."""

import asyncio
from collections import Counter
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from kvferry.bench.soak.answers import Received
from kvferry.bench.soak.mix import Order
from kvferry.bench.soak.verdict import STUCK_S
from kvferry.protocol.errors import CommandError

_FAILURES = (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError)
"""The network's, and those of reading a reply that isn't what it should be."""


class SoakClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, stuck_s: float = STUCK_S) -> None:
        self._http = http
        self._url = url
        self._stuck_s = stuck_s

    async def send(self, order: Order) -> Received:
        got = Received()
        limit, patience = asyncio.timeout(self._stuck_s), asyncio.timeout(order.patience_s)
        try:
            async with limit, patience:
                await self._read(order, got, patience)
        except _FAILURES as error:
            if patience.expired():
                got.ending = "dropped"
            elif limit.expired():
                got.ending, got.error = "stuck", f"it had {got.tokens} tokens"
            else:
                got.ending, got.error = "failed", str(error) or type(error).__name__
        return got

    async def get(self, route: str) -> Any:
        return msgspec.json.decode(await self._call("GET", f"/admin/{route}"))

    async def post(self, route: str, body: dict[str, Any], may_refuse: bool = False) -> bool:
        """Returns whether it was done."""
        return bool(await self._call("POST", f"/admin/{route}", body, may_refuse))

    async def metrics(self) -> Counter[tuple[str, ...]]:
        """By name and then labels, in the order of the labels' names."""
        text, found = (await self._call("GET", "/metrics")).decode(), Counter[tuple[str, ...]]()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = (value for _, value in sorted(sample.labels.items()))
                found[sample.name.removeprefix("kvferry_"), *labels] = int(sample.value)
        return found

    async def _read(self, order: Order, got: Received, patience: asyncio.Timeout) -> None:
        async with self._http.post(self._url + order.route, json=order.body) as reply:
            if not reply.ok:
                raise ValueError(f"HTTP {reply.status}: {await reply.text()}")
            if not order.body.get("stream"):
                got.take(msgspec.json.decode(await reply.read()))
                return
            is_done = False
            async for line in reply.content:
                is_done |= line == b"data: [DONE]\n"
                if line.startswith(b"data: {"):
                    got.take(msgspec.json.decode(line.removeprefix(b"data: ")))
                    if got.tokens and patience.when() and not patience.expired():
                        patience.reschedule(None)
                    if order.leaves_after_tokens and got.tokens >= order.leaves_after_tokens:
                        got.ending = "dropped"
                        return
            if not is_done:
                raise ValueError("The stream ended without [DONE].")

    async def _call(
        self, method: str, path: str, body: dict[str, Any] | None = None, may_refuse: bool = False
    ) -> bytes:
        try:
            async with (
                asyncio.timeout(self._stuck_s),
                self._http.request(method, self._url + path, json=body) as reply,
            ):
                if may_refuse and reply.status == 409:
                    return b""
                if reply.ok:
                    return await reply.read()
                why = f"HTTP {reply.status}: {await reply.text()}"
        except TimeoutError:
            why = f"It had no reply within {self._stuck_s:g} s."
        except _FAILURES as error:
            why = str(error) or type(error).__name__
        raise CommandError(f"{method} {path} failed. {why}")

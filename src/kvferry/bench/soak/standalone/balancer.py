"""Spreads requests and admin calls over the gateways, and knows which failures a fault excuses."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from kvferry.bench.soak.answers import Received
from kvferry.bench.soak.client import AdminCallError, SoakClient
from kvferry.bench.soak.cluster import POLL_S
from kvferry.bench.soak.mix import PlannedRequest

_RELINK_S = 10.0
"""How long the others may take to link to a scheduler or a gateway that is back."""
_EXCUSED_STATUSES = None, 404, 503
"""No reply; a request or a member that the scheduler doesn't know just now; no scheduler."""


class Balancer:
    def __init__(self, gateways: Sequence[SoakClient]) -> None:
        self._in_service = list(gateways)
        self._turns = count()
        self._losses = Counter[SoakClient]()
        self._outages = 0
        self._calm_from = -math.inf

    @contextmanager
    def without(self, gateway: SoakClient, *, is_lost: bool) -> Iterator[None]:
        """`is_lost` says that it is killed or frozen, so that its open connections may fail."""
        self._in_service.remove(gateway)
        self._losses[gateway] += is_lost
        yield
        self._in_service.append(gateway)

    @contextmanager
    def admin_outage(self) -> Iterator[None]:
        """A scheduler or a gateway is disturbed, so an admin call may fail."""
        self._outages += 1
        yield
        self._outages -= 1
        self._calm_from = time.monotonic() + _RELINK_S

    async def send(self, request: PlannedRequest) -> Received:
        losses = self._losses[gateway := self._next()]
        got = await gateway.send(request)
        if got.ending == "failed" and self._losses[gateway] != losses:
            got.ending, got.error = "cut off", None
        return got

    async def get(self, route: str) -> Any:
        while True:
            began = time.monotonic()
            try:
                return await self._next().get(route)
            except AdminCallError as error:
                if not self._excuses(error, began):
                    raise
            await asyncio.sleep(POLL_S)

    async def post(self, route: str, body: dict[str, Any], may_refuse: bool = False) -> bool:
        began = time.monotonic()
        try:
            return await self._next().post(route, body, may_refuse)
        except AdminCallError as error:
            if not self._excuses(error, began):
                raise
            return False

    def _next(self) -> SoakClient:
        return self._in_service[next(self._turns) % len(self._in_service)]

    def _excuses(self, error: AdminCallError, began: float) -> bool:
        was_disturbed = self._outages > 0 or began < self._calm_from
        return was_disturbed and error.status in _EXCUSED_STATUSES

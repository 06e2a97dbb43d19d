"""Where a request is prepared. Each kind has its own threads, so none waits for a slower kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from kvferry.gateway.bodies import Body
from kvferry.gateway.content import LARGE_BYTES
from kvferry.gateway.errors import ApiError

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_TINY_BYTES = 1 << 10
"""Tokenizing so little costs less than handing it to a thread."""
_HUGE_BYTES = 1 << 20
"""Steps on such a body hold the GIL for tens of milliseconds, and those of two would add up."""
_WAIT_S = 60


class Lanes:
    def __init__(self, wait_s: float = _WAIT_S) -> None:
        self._wait_s = wait_s
        self._small = ThreadPoolExecutor(4, "intake")
        self._large = ThreadPoolExecutor(2, "large-intake")
        self._huge = ThreadPoolExecutor(1, "huge-intake")
        self._grammars = ThreadPoolExecutor(4, "grammar-intake")
        self._checks = ThreadPoolExecutor(4, "call-check")

    async def prepare(self, parse: Callable[[], B], finish: Callable[[B], T], size: int) -> T:
        """A large body never waits in its parsed form, which may be ten times its size."""
        if size < LARGE_BYTES:
            body = parse()
            if body.has_grammar:  # Even a tiny schema may take long to compile.
                return await self._on(self._grammars, partial(finish, body))
            if size < _TINY_BYTES and not body.has_variables:
                return finish(body)
            return await self._on(self._small, partial(finish, body))
        threads = self._huge if size > _HUGE_BYTES else self._large
        done = await self._on(threads, lambda: None if (b := parse()).has_grammar else finish(b))
        return done or await self._on(self._grammars, lambda: finish(parse()))

    async def check(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._checks.submit(work))

    async def _on(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        result = asyncio.wrap_future(job := threads.submit(work))
        try:
            await asyncio.wait([result], timeout=self._wait_s)
            if job.cancel():  # It can't once it has begun.
                message = f"This request has waited {self._wait_s:g} s for others to be prepared."
                raise ApiError(503, message, code="intake_full")
            return await result
        finally:
            result.cancel()

"""Where a request is prepared. Each kind has its own threads, so none waits for a slower kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvferry.gateway.content import LARGE_BYTES
from kvferry.gateway.errors import ApiError

T = TypeVar("T")

_TINY_BYTES = 1 << 10
"""Tokenizing so little costs less than handing it to a thread."""
_WAIT_S = 60


class Lanes:
    def __init__(self, wait_s: float = _WAIT_S) -> None:
        self._wait_s = wait_s
        self._small = ThreadPoolExecutor(4, "intake")
        self._large = ThreadPoolExecutor(2, "large-intake")
        self._grammars = ThreadPoolExecutor(4, "grammar-intake")
        self._checks = ThreadPoolExecutor(4, "call-check")

    async def parse(self, work: Callable[[], T], size: int) -> T:
        return await self._on(self._large, work) if size >= LARGE_BYTES else work()

    async def prepare(self, work: Callable[[], T], size: int, has_grammar: bool) -> T:
        if has_grammar:  # Even a tiny schema may take long to compile.
            return await self._on(self._grammars, work)
        if size < _TINY_BYTES:
            return work()
        return await self._on(self._large if size >= LARGE_BYTES else self._small, work)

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

"""The threads that parse and tokenize. Each kind of request has a pool, so slow ones wait apart."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TypeVar, cast

from kvferry.gateway.generation_request import GenerationRequest
from kvferry.gateway.http.body_reader import LARGE_BYTES
from kvferry.gateway.http.errors import ApiError

T = TypeVar("T")
B = TypeVar("B", bound=GenerationRequest)

_TINY_BYTES = 1 << 10
"""Tokenizing so little costs less than handing it to a thread."""
_HUGE_BYTES = 1 << 20
"""Steps on such a body hold the GIL for tens of milliseconds, and those of two would add up."""
_LONG_CALL_S = 0.002
_WAIT_S = 60


class Executors:
    def __init__(self, wait_s: float = _WAIT_S) -> None:
        self._wait_s = wait_s
        self._small = ThreadPoolExecutor(4, "small-input")
        self._large = ThreadPoolExecutor(2, "large-input")
        self._huge = ThreadPoolExecutor(1, "huge-input")
        self._grammars = ThreadPoolExecutor(4, "grammar-input")
        self._checks = ThreadPoolExecutor(4, "call-check")

    async def prepare(self, parse: Callable[[], B], tokenize: Callable[[B], T], size: int) -> T:
        """A large body never waits in its parsed form, which may be ten times its size."""
        if size < LARGE_BYTES:
            body = parse()
            if body.has_grammar:  # Even a tiny schema may take long to compile.
                return await self._run(self._grammars, partial(tokenize, body))
            if size < _TINY_BYTES and not body.has_variables:
                return tokenize(body)
            return await self._run(self._small, partial(tokenize, body))
        threads = self._large
        around: Callable[[], AbstractContextManager[None]] = nullcontext
        if size > _HUGE_BYTES:
            threads, around = self._huge, partial(_yielding_to, asyncio.get_running_loop())

        def work(unless_grammar: bool) -> T | None:
            with around():
                body = parse()
                return None if unless_grammar and body.has_grammar else tokenize(body)

        done = await self._run(threads, partial(work, True))
        return done or cast(T, await self._run(self._grammars, partial(work, False)))

    async def check(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._checks.submit(work))

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        result = asyncio.wrap_future(job := threads.submit(work))
        try:
            await asyncio.wait([result], timeout=self._wait_s)
            if job.cancel():  # It can't once it has begun.
                message = f"This request has waited {self._wait_s:g} s for others to be prepared."
                raise ApiError(503, message, code="intake_full")
            return await result
        finally:
            result.cancel()
            del result, job  # An error's traceback refers to this frame, and so to the body.


@contextmanager
def _yielding_to(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """After each long call, wait for a whole turn of the loop.

    The loop takes the GIL anew for each of its callbacks, so each would wait for one such call.
    """
    last = time.monotonic()

    def on_event(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _LONG_CALL_S and not loop.is_closed():
            turned = threading.Event()
            loop.call_soon_threadsafe(loop.call_soon, turned.set)
            turned.wait(1)
        last = time.monotonic()

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)

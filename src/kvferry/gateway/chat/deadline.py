"""Stopping Python code that runs too long. A chat template may take time quadratic in its chat."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class OverdueError(Exception):
    """The code ran out of time, or is no longer wanted."""


@contextmanager
def deadline(limit_s: float, is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """It is checked at each call of a function, and a template makes one for each look-up."""
    end, calls = time.thread_time() + limit_s, 0

    def on_call(*_: object) -> None:
        nonlocal calls
        calls += 1
        if not calls & 1023 and (time.thread_time() > end or is_unwanted()):
            raise OverdueError

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)

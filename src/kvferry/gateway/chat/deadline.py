"""Stopping Python code that runs too long. A chat template may take time quadratic in its chat."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class OverdueError(BaseException):
    """The code ran out of time, or was cancelled. Jinja would swallow an `Exception`."""


@contextmanager
def deadline(limit_s: float, is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """The limit is checked on function calls, and a template makes one for each look-up."""
    end, calls, is_overdue = 0.0, 0, False

    def on_call(*_: object) -> Callable[..., None] | None:
        nonlocal end, calls, is_overdue
        calls += 1
        if not calls & 1023:  # The clock is a system call, which most chats never get to.
            now = time.thread_time()
            end = end or now + limit_s
            is_overdue = is_overdue or now > end or is_cancelled()
        return _raise_on_next_line if is_overdue else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _raise_on_next_line(_frame: object, event: str, _value: object) -> None:
    """Dropping a generator is a call too. An error there is ignored, and ends the tracing."""
    if event == "line":
        raise OverdueError

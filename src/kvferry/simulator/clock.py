"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, time: float, function: Callable[..., object], *args: Any) -> None:
        """Calls for the same time happen in the order in which they were asked for."""
        heappush(self._calls, (time, next(self._order), function, args))

    def after(self, delay_s: float, function: Callable[..., object], *args: Any) -> None:
        self.at(self.now + delay_s, function, *args)

    def advance(self) -> None:
        """Jump to the next call, and make it."""
        self.now, _, function, args = heappop(self._calls)
        function(*args)

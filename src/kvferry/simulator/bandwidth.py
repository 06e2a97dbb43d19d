"""Copies in virtual time, which share the links that they cross."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kvferry.simulator.clock import Clock


@dataclass(eq=False)
class DataLink:
    """Its bandwidth divides evenly among its copies, whichever way they go."""

    gb_per_s: float
    """0 means no limit."""
    copies: list["Copy"] = field(default_factory=list)

    @property
    def share_bytes_per_s(self) -> float:
        return self.gb_per_s * 1e9 / len(self.copies) or math.inf


class Copy:
    """Goes at its share of the busiest of its links."""

    def __init__(
        self, clock: Clock, links: list[DataLink], size_bytes: int, on_end: Callable[[], None]
    ) -> None:
        self._clock = clock
        self._links = links
        self._on_end = on_end
        self._size_bytes = size_bytes
        self._bytes_left = float(size_bytes)
        self._bytes_per_s = 0.0
        self._ends_at: float | None = None
        for link in links:
            link.copies.append(self)
        self._share_links()

    @property
    def share_done(self) -> float:
        """Once it has ended."""
        return 1 - self._bytes_left / (self._size_bytes or 1)

    def end(self) -> None:
        """End it now, whether or not all has been copied."""
        if self._ends_at is not None:
            self._count_progress()
            self._ends_at = None
            for link in self._links:
                link.copies.remove(self)
            self._share_links()
            self._on_end()

    def _share_links(self) -> None:
        for link in self._links:
            for copy in link.copies:
                copy._set_pace()

    def _set_pace(self) -> None:
        now, pace = self._clock.now, min(link.share_bytes_per_s for link in self._links)
        if pace == self._bytes_per_s:
            return
        self._count_progress()
        self._bytes_per_s = pace
        self._ends_at = now + self._bytes_left / pace
        self._clock.at(self._ends_at, self._end_if_due)

    def _count_progress(self) -> None:
        if self._ends_at is not None:
            left_s = self._ends_at - self._clock.now
            self._bytes_left = left_s * self._bytes_per_s if left_s else 0.0

    def _end_if_due(self) -> None:
        if self._ends_at == self._clock.now:
            self.end()

"""Bounding the memory that accepted requests hold in a gateway: their prompts and their answers."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from kvferry.gateway.http.buffered_writer import BufferedWriter
from kvferry.gateway.http.errors import ApiError
from kvferry.protocol.errors import Failure

_SWEEP_S = 1.0
_SMALL_BYTES = 256 << 10
_SHARE_FOR_LARGE = 0.75
"""The rest is kept for small requests, and for answers to grow into."""


class Holder(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def close(self, why: Failure) -> None: ...


@dataclass(frozen=True)
class _UnsentReply:
    writer: BufferedWriter

    @property
    def held_bytes(self) -> int:
        return self.writer.unsent_bytes

    def close(self, why: Failure) -> None:
        self.writer.abort()


class MemoryLimiter:
    """An answer is charged as it grows. To reserve `max_tokens` would turn most requests away."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._why = f"Requests hold nearly {limit_bytes} bytes of memory (--max-held-bytes)."
        self._charged: dict[Holder, int] = {}
        self._total = 0
        self._next_sweep: asyncio.TimerHandle | None = None

    def admit(self, holder: Holder) -> None:
        size = holder.held_bytes
        limit = self._limit * (1 if size <= _SMALL_BYTES else _SHARE_FOR_LARGE)
        if self._charged and self._total + size > limit:
            raise ApiError.of(Failure("memory_full", self._why))
        self._charge(holder, size)

    def charge_unsent(self, writer: BufferedWriter) -> None:
        """A finished reply stays in memory until its client has read it."""
        if (size := writer.unsent_bytes) > _SMALL_BYTES:
            self.release(reply := _UnsentReply(writer))
            self._charge(reply, size)

    def release(self, holder: Holder) -> None:
        self._total -= self._charged.pop(holder, 0)

    def _charge(self, holder: Holder, size: int) -> None:
        self._charged[holder] = size
        self._total += size
        self._sweep_later()

    def _sweep_later(self) -> None:
        if self._charged and not self._next_sweep:
            self._next_sweep = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        """End the largest requests, soon enough that there is still memory for small ones."""
        sizes = {holder: size for holder in self._charged if (size := holder.held_bytes)}
        self._charged, self._total, self._next_sweep = sizes, sum(sizes.values()), None
        large = [holder for holder, size in sizes.items() if size > _SMALL_BYTES]
        large.sort(key=sizes.__getitem__)
        while large and self._total > self._limit * (1 + _SHARE_FOR_LARGE) / 2:
            self.release(largest := large.pop())
            largest.close(Failure("memory_full", self._why))
        self._sweep_later()

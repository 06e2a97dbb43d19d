"""What a store is: named values, of which the least recently used make way."""

from collections.abc import Mapping
from typing import Protocol

Value = bytes | bytearray | memoryview


class StoreError(Exception):
    """The store can't be reached, or broke off."""


class RefusedError(StoreError):
    """It works, but wouldn't do this. If it was full, room has been made for next time."""


class Store(Protocol):
    """A connection. Its methods block, may be called from several threads, and raise `StoreError`.

    A name ends with a colon and the size of its value.
    """

    def touch(self, names: list[str]) -> list[bool]:
        """Which of them it has. They count as just used, and the first as the most recent."""

    def get(self, names: list[str]) -> list[Value | None]: ...

    def put(self, values: Mapping[str, Value]) -> None:
        """Evicts what it must, to stay within its limit."""

    def delete(self, names: list[str]) -> None: ...

    def close(self) -> None:
        """This doesn't block, and ends any call that does."""

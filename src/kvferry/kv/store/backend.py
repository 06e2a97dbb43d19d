"""The interface of a store: named values, of which the least recently used are evicted."""

from collections.abc import Mapping
from typing import Protocol

Value = bytes | bytearray | memoryview


class StoreError(Exception):
    """The store can't be reached, or broke off."""


class RefusedError(StoreError):
    """The store is up, but refused the call. If it was full, it has evicted for next time."""


class Store(Protocol):
    """A connection. Its methods block, may be called from several threads, and raise `StoreError`.

    A name ends with a colon and the size of its value.
    """

    def touch(self, names: list[str]) -> list[bool]:
        """Says which names exist, and marks them as used, the first as the most recent."""

    def get(self, names: list[str]) -> list[Value | None]: ...

    def put(self, values: Mapping[str, Value]) -> None:
        """Evicts what it must, to stay within its limit."""

    def delete(self, names: list[str]) -> None: ...

    def close(self) -> None:
        """This doesn't block, and ends any call that does."""

"""What a response store does. Each call is atomic, may block, and uses the store's own clock.

A response is *running* while a gateway holds it by a lease, and has *ended* after that. Each holder
has a higher epoch than the one before, and a write with any other epoch changes nothing.

A response stores only its own *turn*, and names its parent. So a turn outlives its response for as
long as a later response of the conversation is stored.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

FORMAT_VERSION = 1
"""Of the tables, the keys, and all that is encoded in them."""
FIRST_EPOCH = 1
OVERHEAD_BYTES = 512
"""What a response is charged besides its contents."""
FOREIGN_LEASES = 6
"""For so many more leases, a response waits for a gateway that has its model."""
TIMEOUT_S = 5.0


class ResponseStoreError(Exception):
    """The store is down, or refuses."""


class StoreFullError(ResponseStoreError):
    def __init__(self) -> None:
        super().__init__("it is full (--response-store-bytes)")


class FormatVersionError(ResponseStoreError):
    def __init__(self, found: object) -> None:
        super().__init__(
            f"its format has version {found}, and this kvferry reads version {FORMAT_VERSION}"
        )


class NewResponse(NamedTuple):
    id: str
    owner: str
    fingerprint: str
    parent: str
    """Empty if it begins a conversation."""
    input: bytes
    snapshot: bytes
    """The response object, as clients retrieve it."""
    job: bytes
    """What another gateway needs to continue it. Empty unless it runs in the background."""


class StoredResponse(NamedTuple):
    epoch: int
    is_running: bool
    entries: int
    """The length of its log."""
    snapshot: bytes


class Turn(NamedTuple):
    input: bytes
    output: bytes


class Claim(NamedTuple):
    id: str
    epoch: int
    owner: str
    fingerprint: str
    crashes: int
    """How many leases have lapsed since its log last grew."""
    snapshot: bytes
    job: bytes


class LogPage(NamedTuple):
    entries: list[bytes]
    is_running: bool


class ResponseStore(Protocol):
    def check(self) -> None:
        """Make sure that the store answers, and has this version's format."""

    def create(self, new: NewResponse) -> bool:
        """Store it as running, with the first epoch. Returns False if its parent's turn is gone."""

    def append(self, id: str, epoch: int, index: int, entry: bytes) -> bool:
        """Returns whether the caller holds it. To repeat a call does no harm."""

    def finish(self, id: str, epoch: int, snapshot: bytes, output: bytes, entry: bytes) -> bool:
        """End it, with a last entry unless that is empty. Returns whether the caller held it.

        With neither output nor entry, it succeeds even if the store is full.
        """

    def renew(self, leases: Mapping[str, int]) -> list[str]:
        """Takes each response's epoch, and returns the ids that the caller no longer holds."""

    def release(self, id: str, epoch: int) -> None:
        """Let any gateway claim it at once. That doesn't count as a crash."""

    def claim(self, fingerprints: Sequence[str]) -> Claim | None:
        """Take a response whose lease has lapsed, with a higher epoch."""

    def get(self, id: str, owner: str) -> StoredResponse | None: ...

    def read_log(self, id: str, owner: str, start: int, count: int) -> LogPage | None: ...

    def conversation(self, id: str, owner: str) -> list[Turn] | None:
        """The turns up to and including this response's, oldest first."""

    def delete(self, id: str, owner: str) -> bool: ...

    def expire(self) -> None:
        """Free some of the responses whose time is up. No call returns those anyway."""

    def close(self) -> None: ...

"""The interface of a stream engine that can copy blocks from its device to a peer's."""

from typing import Protocol, runtime_checkable

from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer


@runtime_checkable
class CopiesDirectly(Protocol):
    async def direct_transfer(self, context: TransferContext) -> KVTransfer | None:
        """One that has passed a self-test. It fetches into the engine's own places, not buffers."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from kvferry.config.bounds import PositiveInt, Text


@dataclass(frozen=True)
class StoreSettings:
    kv_store: Text | None = field(default=None, repr=False)
    """A shared store for KV cache blocks: vineyard://SOCKET_PATH, or the redis:// or rediss:// URL
    of Redis or Valkey."""

    kv_store_gb: Annotated[float, Meta(gt=0, le=1e6)] = 4.0
    """The store's maximum size. The least recently used blocks are evicted."""

    kv_store_timeout_s: Annotated[float, Meta(gt=0, le=60)] = 2.0
    """How long a look-up, or a batch of 8 MB, may take before the store counts as down."""

    kv_store_queue: PositiveInt = 1024
    """How many writes may wait on an instance. More are dropped."""

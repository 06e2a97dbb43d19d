from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from kvferry.config.bounds import PositiveInt, Text


@dataclass(frozen=True)
class StoreSettings:
    kv_store: Text | None = field(default=None, repr=False)
    """Where instances share the blocks that they compute: vineyard://SOCKET_PATH, or the redis://
    or rediss:// URL of a Redis or Valkey."""

    kv_store_gb: Annotated[float, Meta(gt=0, le=1e6)] = 4.0
    """The most to keep there. The blocks that were used longest ago make way."""

    kv_store_timeout_s: Annotated[float, Meta(gt=0, le=60)] = 2.0
    """How long a look-up, or a batch of 8 MB, may take before the store counts as down."""

    kv_store_queue: PositiveInt = 1024
    """How many writes may wait on an instance. One more is dropped."""

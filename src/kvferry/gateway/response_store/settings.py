from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from kvferry.config.bounds import PositiveInt, Text

PRIVATE_FOLDER = "responses"
"""The default store's folder, in the server's temp folder."""


@dataclass(frozen=True)
class ResponseStoreSettings:
    response_store: Text | None = field(default=None, repr=False)
    """Where /v1/responses keeps responses: sqlite:PATH, or the redis:// or rediss:// URL of Redis
    or Valkey. By default, in a private file that is deleted at exit."""

    response_ttl_s: Annotated[float, Meta(gt=0, le=1e9)] = 30 * 24 * 3600.0
    """How long a response is kept after it has ended."""

    response_store_bytes: PositiveInt = 1 << 30
    """The maximum size of the stored responses. The oldest that have ended are evicted."""

    response_lease_s: Annotated[float, Meta(ge=0.1, le=3600)] = 10.0
    """How long a gateway may be silent before another takes over its background responses."""

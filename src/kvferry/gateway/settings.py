from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from kvferry.protocol.bounds import Port, PositiveFloat, PositiveInt, Text


@dataclass(frozen=True)
class GatewaySettings:
    host: Text = "127.0.0.1"
    """The address to listen on."""

    port: Port = 8000
    """The port to listen on. 0 takes any free one."""

    served_model_name: Text | None = None
    """The model's name in the API. By default, MODEL as given."""

    api_key: Text | None = None
    """The bearer token that the /v1 routes need."""

    admin_key: Text | None = None
    """The bearer token that the /admin routes need. Without one they work only on loopback."""

    min_priority: Annotated[int, Meta(le=0)] | None = None
    """The most urgent `priority` that a request may ask for. By default, any."""

    max_body_bytes: PositiveInt = 16 << 20
    """The largest request body."""

    keep_alive_s: PositiveFloat = 5.0
    """How often a waiting stream gets a comment, so that proxies keep it open."""

    write_timeout_s: PositiveFloat = 60.0
    """How long a client may leave its stream unread before its request is cancelled."""

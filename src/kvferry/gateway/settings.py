from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from kvferry.config.bounds import Port, PositiveFloat, PositiveInt, Text
from kvferry.config.files import user_path

Origin = Annotated[str, Meta(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+)$")]


@dataclass(frozen=True)
class GatewaySettings:
    host: Text = "127.0.0.1"
    """The address to listen on."""

    port: Port = 8000
    """The port to listen on. 0 takes any free one."""

    api_key: tuple[Text, ...] = field(default=(), repr=False)
    """The key that the inference routes require, as a bearer token or in x-api-key. Repeat the
    flag for several keys. Requests with different keys share no cached prefix."""

    tenants: Text | None = None
    """A YAML file of tenants, each with a key, a weight, allowed models and limits. Every gateway
    reads it again when it changes. With it, the inference routes always require a key."""

    admin_key: Text | None = field(default=None, repr=False)
    """The bearer token that the /admin routes require. Without it, they work only on loopback."""

    allowed_origins: tuple[Origin, ...] = ()
    """CORS origins that may call the API, such as https://app.example.com, or * for any."""

    ssl_certfile: Text | None = None
    """A PEM file with the certificate and its chain. With it, the port serves only HTTPS."""

    ssl_keyfile: Text | None = None
    """A PEM file with the certificate's key, unless that is in --ssl-certfile."""

    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = 0
    """Whether clients send a certificate: 0 is never, 1 is optional, and 2 is required."""

    ssl_ca_certs: Text | None = None
    """A PEM file with the certificate authorities that sign client certificates."""

    min_priority: Annotated[int, Meta(le=0)] | None = None
    """The most urgent `priority` that a request may ask for. By default, any. A tenant is also
    held to its own min_priority."""

    max_body_bytes: PositiveInt = 16 << 20
    """The maximum size of a request body."""

    max_intake_bytes: PositiveInt = 256 << 20
    """The maximum total size of large bodies being read or tokenized. More get a 503."""

    max_held_bytes: PositiveInt = 512 << 20
    """The maximum memory for the prompts and outputs of accepted requests. Beyond it, large
    requests get a 503."""

    token_cache_bytes: Annotated[int, Meta(ge=0)] = 64 << 20
    """The memory in which a gateway keeps each model's tokens of recent prompts, at about 5 bytes
    each, so that it tokenizes only what is new in a turn. It is unused without prefix caching."""

    max_schema_bytes: PositiveInt = 1 << 20
    """The maximum size of a request's tools and response_format together, as JSON."""

    read_timeout_s: PositiveFloat = 120.0
    """How long a client may take to send its request."""

    keep_alive_s: PositiveFloat = 5.0
    """How often a waiting stream gets a comment, so that proxies keep it open."""

    write_timeout_s: PositiveFloat = 60.0
    """How long a client may leave its reply unread before its request is cancelled."""

    def __post_init__(self) -> None:
        # A gateway may run in another folder. Links stay unresolved, as Kubernetes swaps them.
        if self.tenants:
            object.__setattr__(self, "tenants", str(user_path(self.tenants).absolute()))

    @property
    def requires_key(self) -> bool:
        """A file that lists no tenant lets nobody in."""
        return bool(self.api_key or self.tenants)

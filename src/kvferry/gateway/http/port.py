"""The port that clients use."""

import socket

from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import WILDCARDS, family_of, is_loopback, join_address


def bind(settings: GatewaySettings, *, shared: bool = False) -> socket.socket:
    """The kernel deals connections out among those that listen on a `shared` port."""
    family = family_of(settings.host)
    try:
        return socket.create_server(
            (settings.host, settings.port), family=family, reuse_port=shared
        )
    except OSError as error:
        raise UsageError(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None


def hold_port(settings: GatewaySettings) -> socket.socket:
    """Keeps a shared port ours while no gateway listens. The socket takes no connections."""
    holder = socket.socket(family_of(settings.host))
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind((settings.host, settings.port))
    return holder


def address_on(node: str, host: str) -> str:
    """What `--host` means on another node, which doesn't have this one's address."""
    return host if host in WILDCARDS or is_loopback(host) else node


def url_of(settings: GatewaySettings, listener: socket.socket, node: str | None = None) -> str:
    reached_at = node if node and settings.host in WILDCARDS else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://{join_address(reached_at, listener.getsockname()[1])}"

"""Follows DNS names as their addresses change."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterable

from kvferry.rpc.addresses import family_of, join_address, split_address

log = logging.getLogger(__name__)

_LOOK_UP_S = 1.0


def resolve(name: str) -> set[str]:
    """Every address of a HOST:PORT. It blocks, and raises `OSError` if there is none."""
    host, port = split_address(name)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "it isn't a valid host name") from None
    return {join_address(str(address[0]), port) for *_, address in found}


async def watch_names(names: Iterable[str]) -> AsyncIterator[dict[str, set[str]]]:
    """Yields each name's addresses at every change. One that fails to resolve keeps its last."""
    addresses = {name: set[str]() for name in names}
    failing: set[str] = set()
    while True:
        before = dict(addresses)
        for name in addresses:
            try:
                addresses[name] = await asyncio.to_thread(resolve, name)
                failing.discard(name)
            except OSError as error:
                if name not in failing:
                    log.warning("Can't resolve %s, and will keep trying: %s", name, error.strerror)
                failing.add(name)
        if addresses != before:
            yield dict(addresses)
        await asyncio.sleep(_LOOK_UP_S)


def own_address_towards(address: str) -> str:
    """The one that this machine would send from. Nothing is sent."""
    host, port = split_address(address)
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])

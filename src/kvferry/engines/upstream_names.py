"""Upstreams that are given as a DNS name, such as a headless Service: dns+http://NAME:PORT."""

from collections.abc import AsyncIterator, Iterable
from urllib.parse import urlsplit

from kvferry.engines.plan import assign_upstream
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import join_address
from kvferry.rpc.discovery import resolve, watch_names

GONE_FROM_DNS = "its address has left its DNS name"

_PREFIX = "dns+"


class UpstreamNames:
    def __init__(self, upstreams: Iterable[str]) -> None:
        """Takes the values of --upstream."""
        given = [url.strip() for url in ",".join(upstreams).split(",") if url.strip()]
        self.fixed = [url for url in given if not url.startswith(_PREFIX)]
        self.found: set[str] = set()
        """What `resolve` gave."""
        self._paths: dict[str, str] = {}
        for url in (url.removeprefix(_PREFIX) for url in given if url.startswith(_PREFIX)):
            parts = urlsplit(str(assign_upstream(url, []).upstream))
            if parts.scheme != "http":
                why = "each is reached by its address, which its certificate wouldn't name"
                raise UsageError(f"Upstreams from a DNS name can't use HTTPS: {why}.")
            self._paths[join_address(str(parts.hostname), parts.port or 80)] = parts.path

    @property
    def unresolved(self) -> list[str]:
        return [f"http://{name}{path}" for name, path in self._paths.items()]

    def resolve(self) -> tuple[str, ...]:
        """Every upstream that there is now. It blocks."""
        for name in self._paths:
            try:
                self.found |= self._urls({name: resolve(name)})
            except OSError as error:
                raise UsageError(f"Can't resolve the upstream {name}: {error.strerror}.") from None
        return *self.fixed, *sorted(self.found)

    async def watch(self) -> AsyncIterator[set[str]]:
        """Yields the URLs that the names stand for, at every change."""
        if self._paths:
            async for addresses in watch_names(self._paths):
                yield self._urls(addresses)

    def _urls(self, addresses: dict[str, set[str]]) -> set[str]:
        return {f"http://{one}{self._paths[name]}" for name in addresses for one in addresses[name]}

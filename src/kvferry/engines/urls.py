"""Upstreams' URLs as operators write them."""

from contextlib import suppress
from urllib.parse import urlsplit

from kvferry.protocol.errors import UsageError


def upstream_url(given: str) -> str:
    """One spelling for each server, with a scheme and without `/v1`."""
    given = given.strip()
    if "@" in given:
        raise UsageError("An upstream's URL can't hold credentials. Use --upstream-api-key.")
    with suppress(ValueError):
        parts = urlsplit(given if "://" in given else f"http://{given}")
        is_plain = not (parts.query or parts.fragment) and len(given.split()) == 1
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            path = parts.path.rstrip("/").removesuffix("/chat/completions")
            path = path.removesuffix("/completions").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc.lower()}{path}"
    raise UsageError(f"The upstream {given!r} isn't a URL such as http://HOST:PORT.")

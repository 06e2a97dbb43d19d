"""Checks the URL of `--kv-store`, and connects to the store that it names."""

from urllib.parse import urlsplit

from kvferry.config.files import user_path
from kvferry.config.plugins import require_extra
from kvferry.kv.store.backend import Store
from kvferry.kv.store.settings import StoreSettings
from kvferry.protocol.errors import UsageError

_VINEYARD = "vineyard://"


def checked_url(url: str) -> str:
    """Returns the URL with any path absolute. Errors never quote it: it may hold a password."""
    scheme, _, rest = url.partition("://")
    if f"{scheme.lower()}://" == _VINEYARD and rest:
        require_extra("--kv-store vineyard://", "vineyard", "vineyard")
        return f"{_VINEYARD}{user_path(rest).absolute()}"
    if scheme.lower() not in ("redis", "rediss") or not rest:
        raise UsageError(
            "--kv-store must be vineyard://SOCKET_PATH, or a redis:// or rediss:// URL, such as "
            "redis://127.0.0.1:6379. Valkey's are the same."
        )
    require_extra("--kv-store redis://", "redis", "redis")
    from kvferry.kv.store.redis import check_url

    check_url(url := f"{scheme.lower()}://{rest}")
    return url


def describe(url: str) -> str:
    """The URL without its credentials."""
    if url.startswith(_VINEYARD):
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def connect(settings: StoreSettings) -> Store:
    url, limit = str(settings.kv_store), int(settings.kv_store_gb * 1e9)
    if url.startswith(_VINEYARD):
        from kvferry.kv.store.vineyard.proxy import VineyardStore

        return VineyardStore(url.removeprefix(_VINEYARD), limit)
    from kvferry.kv.store.redis import RedisStore

    return RedisStore(url, limit, settings.kv_store_timeout_s)

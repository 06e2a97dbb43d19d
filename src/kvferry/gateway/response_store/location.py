"""Checks `--response-store`, and opens the store that it names."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kvferry.config.files import user_path
from kvferry.config.plugins import require_extra
from kvferry.gateway.response_store.backend import ResponseStore, ResponseStoreError
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.response_store.sqlite import SqliteStore
from kvferry.protocol.errors import UsageError

SQLITE = "sqlite:"
NEEDS_REDIS = "Gateways on several nodes need --response-store with a Redis URL"


def checked_store(settings: ResponseStoreSettings) -> ResponseStoreSettings:
    """Returns them with any path absolute. Errors never quote the URL: it may hold a password."""
    if not (url := settings.response_store):
        return settings
    scheme, _, rest = url.partition(":")
    if scheme.lower() == "sqlite" and rest and rest != ":memory:":
        url = f"{SQLITE}{user_path(rest).absolute()}"
    elif scheme.lower() in ("redis", "rediss") and rest.startswith("//"):
        require_extra("--response-store redis://", "redis", "redis")
        from kvferry.kv.store.redis import check_url

        check_url(url := f"{scheme.lower()}:{rest}", "--response-store")
    else:
        raise UsageError(
            "--response-store must be sqlite:PATH with the path of a file, or a redis:// or "
            "rediss:// URL, such as redis://127.0.0.1:6379."
        )
    settings = replace(settings, response_store=url)
    if url.startswith(SQLITE):  # Redis may come up later, but a file won't mend itself.
        try:
            with closing(open_store(settings, "")) as store:
                store.check()
        except ResponseStoreError as error:
            raise UsageError(f"Can't use --response-store {url}: {error}.") from None
    return settings


def is_on_one_machine(settings: ResponseStoreSettings) -> bool:
    return (settings.response_store or SQLITE).startswith(SQLITE)


def open_store(settings: ResponseStoreSettings, private_folder: str | None) -> ResponseStore:
    """It connects at its first call. A gateway on another machine has no `private_folder`."""
    if private_folder is None and is_on_one_machine(settings):
        raise ResponseStoreError(f"it is on another machine. {NEEDS_REDIS}")
    if not (url := settings.response_store):
        return SqliteStore(Path(str(private_folder), "responses.db"), settings, is_lasting=False)
    if url.startswith(SQLITE):
        return SqliteStore(Path(url.removeprefix(SQLITE)), settings, is_lasting=True)
    from kvferry.gateway.response_store.redis import RedisResponseStore

    return RedisResponseStore(url, settings)

"""A response store in Redis or Valkey, which gateways on any machine share. See `redis.lua`."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from math import ceil
from typing import Any

import redis

from kvferry.gateway.response_store.backend import (
    FIRST_EPOCH,
    FOREIGN_LEASES,
    FORMAT_VERSION,
    OVERHEAD_BYTES,
    TIMEOUT_S,
    Claim,
    FormatVersionError,
    LogPage,
    NewResponse,
    ResponseStoreError,
    StoredResponse,
    StoreFullError,
    Turn,
)
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.kv.store.redis import redis_client


class RedisResponseStore:
    def __init__(self, url: str, settings: ResponseStoreSettings) -> None:
        self._redis = redis_client(url, TIMEOUT_S)
        source = files("kvferry.gateway.response_store").joinpath("redis.lua").read_text()
        self._script = self._redis.register_script(source)
        self._settings = (
            *(FORMAT_VERSION, FIRST_EPOCH, OVERHEAD_BYTES, FOREIGN_LEASES),
            settings.response_store_bytes,
            ceil(1000 * settings.response_lease_s),
            ceil(1000 * settings.response_ttl_s),
        )

    def check(self) -> None:
        self._call("check")

    def create(self, new: NewResponse) -> bool:
        return bool(self._call("create", *new))

    def append(self, id: str, epoch: int, index: int, entry: bytes) -> bool:
        return bool(self._call("append", id, epoch, index, entry))

    def finish(self, id: str, epoch: int, snapshot: bytes, output: bytes, entry: bytes) -> bool:
        return bool(self._call("finish", id, epoch, snapshot, output, entry))

    def renew(self, leases: Mapping[str, int]) -> list[str]:
        return [id.decode() for id in self._call("renew", json.dumps(leases))]

    def release(self, id: str, epoch: int) -> None:
        self._call("release", id, epoch)

    def claim(self, fingerprints: Sequence[str]) -> Claim | None:
        if not (found := self._call("claim", *fingerprints)):
            return None
        id, epoch, owner, made_by, crashes, snapshot, job = found
        return Claim(id.decode(), epoch, owner.decode(), made_by.decode(), crashes, snapshot, job)

    def get(self, id: str, owner: str) -> StoredResponse | None:
        if not (found := self._call("get", id, owner)):
            return None
        epoch, is_running, entries, snapshot = found
        return StoredResponse(int(epoch), bool(is_running), int(entries), snapshot)

    def read_log(self, id: str, owner: str, start: int, count: int) -> LogPage | None:
        found = self._call("read_log", id, owner, start, count)
        return LogPage(found[0], bool(found[1])) if found else None

    def conversation(self, id: str, owner: str) -> list[Turn] | None:
        found = self._call("conversation", id, owner)
        return [Turn(*turn) for turn in reversed(found)] if found else None

    def delete(self, id: str, owner: str) -> bool:
        return bool(self._call("delete", id, owner))

    def expire(self) -> None:
        self._call("expire")

    def close(self) -> None:
        self._redis.connection_pool.disconnect()

    def _call(self, name: str, *arguments: str | bytes | int) -> Any:
        try:
            return self._script(args=(name, *self._settings, *arguments))
        except (redis.ConnectionError, OSError) as error:  # Clients mustn't learn its address.
            raise ResponseStoreError(f"Redis can't be reached ({type(error).__name__})") from None
        except redis.RedisError as error:
            match str(error).split():
                case ["STORE_FULL", *_]:
                    raise StoreFullError from None
                case ["FORMAT_VERSION", version]:
                    raise FormatVersionError(version) from None
            raise ResponseStoreError(str(error).partition(" script: ")[0].rstrip(".")) from None

"""Redis or Valkey. The limit is kept by scripts of ours, so the server can have other users."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvferry.kv.store.backend import RefusedError, StoreError, Value
from kvferry.kv.store.values import PREFIX, size_of
from kvferry.protocol.errors import UsageError

_KEYS = f"{PREFIX}used", f"{PREFIX}bytes"
"""A sorted set of the names, by the server's time of their last use; and their size in all."""

_COMMON = """
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local function size(name) return tonumber(string.match(name, '%d+$')) end
local function evict(bytes)
  while bytes > 0 do
    local oldest = redis.call('ZPOPMIN', KEYS[1])[1]
    if not oldest then return redis.call('DEL', KEYS[2]) end
    redis.call('UNLINK', oldest)
    redis.call('DECRBY', KEYS[2], size(oldest))
    bytes = bytes - size(oldest)
  end
end
"""
_TOUCH = """
local found = {}
for i, name in ipairs(ARGV) do
  found[i] = redis.call('EXISTS', name)
  -- A server that is out of memory refuses even this.
  redis.pcall('ZADD', KEYS[1], 'XX', string.format('%d', now - i), name)
end
return found
"""
_ADMIT = """
-- The server may have evicted our own accounts, or someone may have spoilt them.
if redis.call('TYPE', KEYS[1]).ok ~= 'zset' then redis.call('DEL', KEYS[1], KEYS[2]) end
if not string.match(tostring(redis.pcall('GET', KEYS[2])), '^%d+$') then
  local total = 0
  for _, name in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do total = total + size(name) end
  redis.call('SET', KEYS[2], string.format('%d', total))
end
for i = 2, #ARGV do
  if redis.call('ZADD', KEYS[1], string.format('%d', now - i), ARGV[i]) == 1 then
    redis.call('INCRBY', KEYS[2], size(ARGV[i]))
  end
end
evict((redis.call('GET', KEYS[2]) or 0) - ARGV[1])
return redis.call('ZMSCORE', KEYS[1], unpack(ARGV, 2))
"""
_DROP_UNCOUNTED = """
for _, name in ipairs(ARGV) do
  if not redis.call('ZSCORE', KEYS[1], name) then redis.call('UNLINK', name) end
end
"""
_EVICT = "evict(tonumber(ARGV[1]))"


def check_url(url: str, flag: str = "--kv-store") -> None:
    try:
        parts = urlsplit(url)
        # A password with a bare / or # would be taken for something else, and then be logged.
        if (
            not (parts.hostname or "").encode("idna")
            or parts.fragment
            or not re.fullmatch(r"/?\d*", parts.path)
        ):
            raise ValueError
        redis.ConnectionPool.from_url(url).make_connection()
    except (ValueError, TypeError, redis.RedisError):
        raise UsageError(
            f"{flag} isn't a Redis URL, as in redis://USER:PASSWORD@HOST:PORT/DB. Check its "
            "host, port and options, and percent-encode its password."
        ) from None


def redis_client(url: str, timeout_s: float, **options: Any) -> Any:
    return redis.Redis.from_url(
        url,
        socket_timeout=timeout_s,
        socket_connect_timeout=timeout_s,
        retry=Retry(NoBackoff(), 0),
        **options,
    )


class RedisStore:
    def __init__(self, url: str, limit_bytes: int, timeout_s: float) -> None:
        self._limit_bytes = limit_bytes
        self._redis = redis_client(url, timeout_s, socket_read_size=1 << 20)
        self._touch, self._admit, self._evict = (
            self._redis.register_script(_COMMON + body) for body in (_TOUCH, _ADMIT, _EVICT)
        )
        self._drop_uncounted = self._redis.register_script(_DROP_UNCOUNTED)
        self.touch([])

    def touch(self, names: list[str]) -> list[bool]:
        with _as_store_error():
            return list(map(bool, self._touch(_KEYS, names)))

    def get(self, names: list[str]) -> list[Value | None]:
        with _as_store_error():
            return list(self._redis.mget(names))

    def put(self, values: Mapping[str, Value]) -> None:
        with _as_store_error():
            try:
                # Counted first, so that a writer's death can't leave a value that nothing evicts.
                kept = self._admit(_KEYS, [self._limit_bytes, *values])
                pairs = zip(values.items(), kept, strict=True)
                if admitted := {name: memoryview(value) for (name, value), score in pairs if score}:
                    self._redis.mset(admitted)
                    # Another writer may have evicted some of them before they were written.
                    self._drop_uncounted(_KEYS, list(admitted))
            except redis.ResponseError as error:
                if isinstance(error, redis.OutOfMemoryError) or "OOM" in str(error):
                    self._evict(_KEYS, [2 * sum(map(size_of, values))])
                raise RefusedError(str(error).partition(" script: ")[0]) from None

    def delete(self, names: list[str]) -> None:
        with _as_store_error():
            self._redis.unlink(*names)

    def close(self) -> None:
        self._redis.connection_pool.disconnect()


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except redis.ResponseError as error:
        raise RefusedError(str(error)) from None
    except (redis.RedisError, OSError) as error:
        raise StoreError(str(error)) from None

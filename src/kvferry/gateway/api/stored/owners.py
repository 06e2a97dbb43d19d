"""A response belongs to the API key that made it. The store has only a slow hash of the key."""

import asyncio
import hashlib
from collections.abc import Sequence

_SALT = b"kvferry response owner"
_ROUNDS = 100_000


class Owners:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._hashes: dict[str, str] = {}

    async def of(self, key: str | None) -> str:
        if key is None:
            return ""
        if key not in self._hashes:
            hashing = asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", key.encode(), _SALT, _ROUNDS)
            self._hashes[key] = (await hashing).hex()
        return self._hashes[key]

    async def key_of(self, owner: str) -> str | None:
        for key in self._keys:
            if await self.of(key) == owner:
                return key
        return None

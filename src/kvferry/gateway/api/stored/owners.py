"""A response belongs to the tenant or the --api-key that made it.

The store has a tenant's name, which outlasts its keys, or a slow hash of the --api-key.
"""

import asyncio
import hashlib
from dataclasses import replace

from kvferry.gateway.tenants.identity import Identity, salt_of
from kvferry.gateway.tenants.keys import ApiKeys
from kvferry.protocol.types import Tenant

_SALT = b"kvferry response owner"
_ROUNDS = 100_000
_TENANT = "tenant:"


class Owners:
    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys
        self._hashes: dict[str, str] = {}

    async def of(self, identity: Identity) -> str:
        if identity.tenant:
            return _TENANT + identity.tenant.name
        if (key := identity.api_key) is None:
            return ""
        if key not in self._hashes:
            hashing = asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", key.encode(), _SALT, _ROUNDS)
            self._hashes[key] = (await hashing).hex()
        return self._hashes[key]

    async def identity(self, owner: str) -> Identity:
        """To continue a response. Like any running request, it outlasts its owner's rights."""
        if owner.startswith(_TENANT):
            tenant = Tenant(owner.removeprefix(_TENANT))
            known = self._keys.tenants.get(tenant.name)
            return replace(known, models=None) if known else Identity(tenant, salt=salt_of(tenant))
        for identity in self._keys.api_keys.values():
            if await self.of(identity) == owner:
                return identity
        return Identity(salt=owner or None)

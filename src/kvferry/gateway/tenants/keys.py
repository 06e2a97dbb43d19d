"""The keys of the inference routes: those of --api-key, and the tenants'."""

import stat
from contextlib import suppress
from pathlib import Path

from kvferry.config.files import read_text
from kvferry.config.tenants import key_digest, parse_tenants
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.tenants.identity import Identity
from kvferry.protocol.errors import UsageError


class ApiKeys:
    """Making one reads the tenants file, and raises `UsageError` at a mistake in it."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.path = Path(settings.tenants) if settings.tenants else None
        self.text: str | None = None
        """Of the file that is in force."""
        self.tenants: dict[str, Identity] = {}
        are_several = bool(self.path) or len(settings.api_key) > 1
        self.api_keys = {
            digest: Identity(salt=f"key:{digest.hex()}" if are_several else None, api_key=key)
            for key in settings.api_key
            for digest in [key_digest(key.encode())]
        }
        self._by_digest = self.api_keys
        self._admin_keys = [key_digest(settings.admin_key.encode())] if settings.admin_key else []
        if self.path:
            self.apply(self.read())

    def identify(self, key: bytes) -> Identity | None:
        """The time that this takes depends only on digests, which tell nothing about any key."""
        return self._by_digest.get(key_digest(key))

    def read(self) -> str:
        assert self.path
        with suppress(OSError):  # Reading it gives the same error, with a message.
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise UsageError(f"--tenants {self.path} must be a regular file, to be read again.")
        return read_text(self.path)

    def apply(self, text: str) -> None:
        """A thread may call it, as it only replaces dicts. A mistake changes nothing."""
        assert self.path
        entries = parse_tenants(self.path, text, [*self.api_keys, *self._admin_keys])
        identities = {entry.key_sha256: Identity.of(entry) for entry in entries}
        self.tenants = {entry.tenant.name: identities[entry.key_sha256] for entry in entries}
        self._by_digest = self.api_keys | identities
        self.text = text

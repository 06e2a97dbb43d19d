"""Whom a request is from, as far as its key tells."""

from dataclasses import dataclass, field

from kvferry.config.tenants import TenantEntry
from kvferry.protocol.types import Tenant


@dataclass(frozen=True)
class Identity:
    """Without arguments, it is any client of a server that has no keys."""

    tenant: Tenant | None = None
    models: tuple[str, ...] | None = None
    """The names that it may use. None allows all."""
    min_priority: int | None = None
    salt: str | None = field(default=None, repr=False)
    """Keeps its cached prefixes from all others. None if there are no others."""
    api_key: str | None = field(default=None, repr=False)
    """Which --api-key it has. None for a tenant."""

    @staticmethod
    def of(entry: TenantEntry) -> "Identity":
        return Identity(entry.tenant, entry.models, entry.min_priority, salt_of(entry.tenant))


def salt_of(tenant: Tenant) -> str:
    """It comes from the name, so that a new key finds the cache as the old one left it."""
    return f"tenant:{tenant.name}"

"""What a gateway serves, where models come and go with their instances. It has no I/O or clock."""

from collections.abc import Set

from msgspec.structs import replace

from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.types import Pool

_NO_DEFAULT = "It is the --default-model, and no instance of it has registered."


class KnownModels:
    """A model outlives its last instance, so that its requests wait for the next one."""

    def __init__(self, default: str | None, kept_s: float) -> None:
        self._default = default
        self._kept_s = kept_s
        self._last = Membership()
        self._gone_at: dict[Pool, float] = {}

    def complete(self, membership: Membership, loaded: Set[Pool], now: float) -> Membership:
        """Adds those models, and puts all in an order that is the same in every gateway."""
        present = {status.pool for status in membership.pools}
        served = {pool.model for pool in present & loaded}
        gone = (pool for pool in loaded if pool.model not in served)
        self._gone_at = {pool: self._gone_at.get(pool, now) for pool in gone}
        kept = {
            pool
            for pool, at in self._gone_at.items()
            if now - at < self._kept_s or pool.model == self._default or not served
        }
        vacant = [replace(s, instances=frozenset()) for s in self._last.pools if s.pool in kept]
        if self._default and all(pool.model != self._default for pool in present | kept):
            vacant.append(PoolStatus(Pool(self._default), failure=_NO_DEFAULT))
        absent = {pool.model for pool in kept} - {pool.model for pool in present}
        adapters = {one.name: one for one in self._last.adapters if one.model in absent}
        adapters |= {one.name: one for one in membership.adapters}

        def rank(status: PoolStatus) -> tuple[bool, bool, str, str]:
            pool = status.pool
            return pool.model != self._default, pool.model in absent, pool.model, pool.fingerprint

        self._last = replace(
            membership,
            pools=tuple(sorted([*membership.pools, *vacant], key=rank)),
            adapters=tuple(adapters[name] for name in sorted(adapters)),
        )
        return self._last

"""A pool's instances, as one cluster, or as a prefill and a decode cluster with a queue each."""

from collections.abc import Callable, Iterator

from kvferry.protocol.types import InstanceInfo, PdRole
from kvferry.scheduler.cache.turn_gaps import TurnGaps
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.view import Cluster, InstanceView


class ClusterState:
    def __init__(self, is_disaggregated: bool, is_leading: Callable[[], bool]) -> None:
        self.is_leading = is_leading
        self.reach: dict[str, frozenset[str]] = {}
        pd_roles: tuple[PdRole, ...] = ("decode", "prefill") if is_disaggregated else ("mixed",)
        self.turn_gaps = TurnGaps()
        self.clusters = {
            pd_role: Cluster(pd_role, self.reach, self.turn_gaps) for pd_role in pd_roles
        }
        self.instances: dict[str, InstanceView] = {}
        self.has_mixed_units = False
        """An embedding model's units are mixed even under disaggregation, and count as decode."""
        self._only_pd_role: PdRole | None = None if is_disaggregated else "mixed"
        self._units: dict[str, list[InstanceView]] = {}

    @property
    def queued(self) -> int:
        return sum(len(cluster.queue) for cluster in self.clusters.values())

    @property
    def waiting(self) -> int:
        return sum(cluster.totals.waiting for cluster in self.clusters.values())

    def cluster_for(self, queued: Queued) -> Cluster:
        return self.clusters[self._only_pd_role or queued.pd_role]

    def regroup(self) -> None:
        """While prefill or decode has no healthy instance, all wait in the other's queue."""
        left = [
            c.pd_role
            for c in self.clusters.values()
            if any(i.is_healthy for i in c.instances.values())
        ]
        if (only_pd_role := left[0] if len(left) == 1 else None) != self._only_pd_role:
            self._only_pd_role = only_pd_role
            for queued in [queued for c in self.clusters.values() for queued in c.queue]:
                self.dequeue(queued.request)
                self.cluster_for(queued).queue.add(queued)

    def dequeue(self, request: str) -> None:
        for cluster in self.clusters.values():
            cluster.queue.remove(request)

    def healthy(self, gateway: str) -> Iterator[InstanceView]:
        return (i for cluster in self.clusters.values() for i in cluster.healthy(gateway))

    def destinations(
        self, gateway: str, tokens: int, source: InstanceView
    ) -> Iterator[InstanceView]:
        """Where a request that has to leave `source` would fit: same P/D role, emptiest first."""
        for cluster in sorted(
            self.clusters.values(), key=lambda c: c.pd_role != source.unit.pd_role
        ):
            yield from (i for i in cluster.by_room(gateway) if i is not source and i.fits(tokens))

    def ranks_with(self, instance: InstanceView) -> list[InstanceView]:
        """The instances of its unit."""
        return self._units[instance.unit.id] if instance.unit.size > 1 else [instance]

    def add(self, id: str, info: InstanceInfo) -> InstanceView:
        self.has_mixed_units = info.unit.pd_role == "mixed"
        cluster = self.clusters.get(info.unit.pd_role) or self.clusters["decode"]
        instance = self.instances[id] = cluster.add(id, info)
        ranks = self._units.setdefault(info.unit.id, [])
        ranks.append(instance)
        for rank in ranks if len(ranks) == info.unit.size else [instance]:
            rank.is_whole = len(ranks) >= info.unit.size
        return instance

    def remove(self, id: str) -> None:
        if not (instance := self.instances.pop(id, None)):
            return
        instance.cluster.remove(id)
        ranks = self._units[instance.unit.id]
        ranks.remove(instance)
        for rank in ranks:
            rank.is_whole = len(ranks) >= instance.unit.size
        if not ranks:
            del self._units[instance.unit.id]

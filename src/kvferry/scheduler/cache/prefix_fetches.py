"""Follows prefixes that one instance fetches from another: for a new turn, or while idle."""

from dataclasses import dataclass

from kvferry.protocol.actions import Send
from kvferry.protocol.messages import DemotePrefix, ExportPrefix, ImportPrefix, PrefixExported
from kvferry.protocol.types import Phase
from kvferry.scheduler.cache.instance_cache import PrefixView
from kvferry.scheduler.reservations import Reservations
from kvferry.scheduler.view import Demand, InstanceView

_EXPORT_WAIT_S = 5.0


@dataclass
class _Fetch:
    source: InstanceView
    to: InstanceView
    prefix: PrefixView | None
    """The copy at the source that this one supersedes."""
    is_idle: bool


class PrefixFetches:
    def __init__(self, reservations: Reservations) -> None:
        self._reservations = reservations
        self._open: dict[int, _Fetch] = {}

    def __len__(self) -> int:
        return len(self._open)

    def is_moving(self, prefix: PrefixView) -> bool:
        return any(fetch.prefix is prefix for fetch in self._open.values())

    def follow(
        self, attempt: int, source: InstanceView, to: InstanceView, prefix: PrefixView | None
    ) -> None:
        """For an attempt that was placed with a source."""
        self._begin(attempt, _Fetch(source, to, prefix, is_idle=False))

    def move(self, prefix: PrefixView, source: InstanceView, to: InstanceView, now: float) -> None:
        """Only the source has its tokens, which the destination needs, so it is asked first."""
        prefix.moves_tried += 1
        demand = Demand(prefix.tokens, 0, is_migration=True)
        attempt = self._reservations.hold(demand, to, now + _EXPORT_WAIT_S)
        self._begin(attempt, _Fetch(source, to, prefix, is_idle=True))
        self._send(source, ExportPrefix(attempt, prefix.name))

    def on_exported(self, exported: PrefixExported, now: float) -> None:
        fetch = self._open.get(exported.attempt)
        if fetch and exported.prefix:
            source = fetch.source.block_address
            self._send(fetch.to, ImportPrefix(exported.attempt, exported.prefix, source))
        else:
            self._reservations.on_ack(exported.attempt, False, now)

    def settle(self, to: InstanceView) -> None:
        """End the fetches that `to` has finished, or will never make."""
        phases = {resident.attempt: resident.phase for resident in to.residents}
        for attempt in to.fetching - to.reserved.keys():
            if phases.get(attempt) is not Phase.ARRIVING:
                self._demote_superseded(self._end(attempt), has_started=attempt in phases)

    def tick(self) -> None:
        for to in dict.fromkeys(fetch.to for fetch in self._open.values()):
            self.settle(to)

    def on_closed(self, peer: str) -> None:
        for attempt in [a for a, fetch in self._open.items() if fetch.to.id == peer]:
            self._end(attempt)

    def _begin(self, attempt: int, fetch: _Fetch) -> None:
        self._open[attempt] = fetch
        fetch.source.serving += 1
        fetch.to.fetching.add(attempt)

    def _end(self, attempt: int) -> _Fetch:
        fetch = self._open.pop(attempt)
        fetch.source.serving -= 1
        fetch.to.fetching.remove(attempt)
        return fetch

    def _demote_superseded(self, fetch: _Fetch, *, has_started: bool) -> None:
        if not (prefix := fetch.prefix):
            return
        holder = fetch.source
        has_arrived = prefix.name in fetch.to.cache.idle if fetch.is_idle else has_started
        if not has_arrived:
            return
        if fetch.is_idle and prefix.name not in holder.cache.idle and not holder.departure:
            holder = fetch.to  # Its next turn has begun meanwhile, from the source's copy.
        holder.cache.forget(prefix.name)
        self._send(holder, DemotePrefix(prefix.name))

    def _send(self, to: InstanceView, message: DemotePrefix | ExportPrefix | ImportPrefix) -> None:
        self._reservations.actions.append(Send(to.id, message))

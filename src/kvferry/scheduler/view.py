"""The cluster as the scheduler knows it. Policies read it; only the scheduler changes it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

from kvferry.protocol.keys import blocks_for
from kvferry.protocol.messages import Capacity, Load, Phase, Resident

UNSEATED = (Phase.WAITING, Phase.PREEMPTED)


@dataclass(frozen=True, eq=False)
class Queued:
    """A request in the central queue."""

    request: str
    gateway: str
    tokens: int
    priority: int
    arrival: float
    alone: bool

    def rank(self) -> tuple[int, float, str]:
        return self.priority, self.arrival, self.request


class Queue:
    """The most urgent request first, and the oldest among equals."""

    def __init__(self) -> None:
        self._in_order: list[Queued] = []
        self._by_request: dict[str, Queued] = {}

    def __len__(self) -> int:
        return len(self._in_order)

    def __contains__(self, request: str) -> bool:
        return request in self._by_request

    def __iter__(self) -> Iterator[Queued]:
        """The entry in hand may be removed along the way."""
        index = 0
        while index < len(self._in_order):
            entry = self._in_order[index]
            yield entry
            index += entry.request in self._by_request

    def add(self, entry: Queued) -> None:
        self.remove(entry.request)
        self._by_request[entry.request] = entry
        insort(self._in_order, entry, key=Queued.rank)

    def remove(self, request: str) -> None:
        if entry := self._by_request.pop(request, None):
            del self._in_order[bisect_left(self._in_order, entry.rank(), key=Queued.rank)]


class InstanceView:
    """An instance's last report, plus what has been decided about it since."""

    def __init__(self, id: str, capacity: Capacity, load: Load) -> None:
        self.id = id
        self.capacity = capacity
        self.load = load
        self.booked: dict[int, int] = {}
        """Tokens on their way here that no report has counted, by attempt."""
        self.departing: set[int] = set()
        """Attempts that have been told to go."""
        self.resting: dict[int, float] = {}
        """Attempts whose migration failed, and when to try again."""
        self.drain_deadline: float | None = None
        self.set_aside_for: str | None = None
        """A request that is suspected of crashing instances, and must run alone."""
        self.refresh()

    def refresh(self) -> None:
        residents = self.load.residents
        unseated = [r.tokens for r in residents if r.phase in UNSEATED]
        leaving = [r for r in residents if r.phase is Phase.STOPPED or r.attempt in self.departing]
        claims = [*unseated, *self.booked.values()]
        self.room = self.capacity.blocks - self.load.blocks_held - sum(map(self.blocks_for, claims))
        """Free blocks that nobody has a claim on."""
        self.leaving_blocks = sum(self.blocks_for(r.tokens) for r in leaving)
        self.requests = len(self.booked) + sum(r.phase is not Phase.STOPPED for r in residents)
        self.waiting = len(unseated)

    @property
    def is_open(self) -> bool:
        return self.drain_deadline is None and self.set_aside_for is None

    @property
    def is_empty(self) -> bool:
        return not self.load.residents and not self.booked

    def blocks_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.capacity.block_size)

    def fits(self, tokens: int, spare_blocks: int = 0) -> bool:
        has_seat = self.requests < self.capacity.max_sequences
        return has_seat and self.room - self.blocks_for(tokens) >= spare_blocks

    def movable(self) -> list[Resident]:
        return [
            resident
            for resident in self.load.residents
            if resident.phase not in (Phase.ARRIVING, Phase.STOPPED)
            and resident.attempt not in self.departing
            and resident.attempt not in self.resting
        ]


class Cluster:
    def __init__(self) -> None:
        self.queue = Queue()
        self.instances: dict[str, InstanceView] = {}
        self.reach: dict[str, frozenset[str]] = {}

    def open_to(self, gateway: str) -> list[InstanceView]:
        """The instances that may take a request of `gateway`'s."""
        reach = self.reach.get(gateway, frozenset())
        return [i for i in self.instances.values() if i.is_open and i.id in reach]

    def roomiest(self, gateway: str, tokens: int, source: InstanceView) -> InstanceView | None:
        """The best destination for a request that has to leave `source`, if it fits anywhere."""
        fitting = [i for i in self.open_to(gateway) if i is not source and i.fits(tokens)]
        return max(fitting, key=lambda instance: instance.room, default=None)

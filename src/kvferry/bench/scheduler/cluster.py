"""A scheduler whose CPU time is counted, and stand-ins that do as it says in virtual time."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count

from kvferry.bench.scheduler.instance import GATEWAY, HashedHistory, ReportingInstance
from kvferry.protocol.actions import TICK_S, Action, Send
from kvferry.protocol.costs import Costs
from kvferry.protocol.messages import (
    VERSION,
    ConnectedTo,
    DemotePrefix,
    ExportPrefix,
    Hello,
    ImportPrefix,
    Message,
    Place,
    PlaceAck,
    PrefixExported,
    Submit,
)
from kvferry.protocol.types import Capacity, InstanceInfo, PrefixTokens
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.pools import PoolSchedulers
from kvferry.scheduler.settings import SchedulerSettings

COSTS = Costs(decode=(0.011, 9e-8), prefill=(3.2e-5, 2.4e-9), fetch=(1e-5, 0.001))
"""Those of the profile `pro6000-8b`, with copies at 12.5 GB/s."""

Start = Callable[[Place, HashedHistory], None]


class TimedCluster:
    def __init__(
        self, policy: str, instances: int, placements: int, capacity: Capacity, start: Start
    ) -> None:
        """`start` runs a request that has been placed."""
        settings = SchedulerSettings()
        self.instances = {str(n): ReportingInstance(capacity, COSTS) for n in range(instances)}
        self.now = self.cpu_s = 0.0
        self.counts = Counter[str]()
        self._scheduler = PoolSchedulers(settings, type(make_policy(policy, settings)), 0)
        self._placements, self._start = placements, start
        self._queued: dict[str, HashedHistory] = {}
        self._exported: dict[int, HashedHistory] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()
        self._deliver(GATEWAY, ConnectedTo(frozenset(self.instances)))
        for name in self.instances:
            self._deliver(name, Hello(VERSION, "", name, InstanceInfo(capacity, name)))
        self.after(TICK_S, self._tick)

    def after(self, delay_s: float, event: Callable[[], None]) -> None:
        heappush(self._events, (self.now + delay_s, next(self._serials), event))

    def run(self) -> None:
        """Only this is timed, and not the first reports."""
        for name in self.instances:
            self.report(name)
        self.cpu_s = 0.0
        while self.counts["placements"] < self._placements:
            self.now, _, event = heappop(self._events)
            event()

    def submit(self, history: HashedHistory) -> None:
        self._queued[request := str(next(self._serials))] = history
        self._deliver(GATEWAY, Submit(request, history.tokens, 0, 0.0, history.checkpoints()))

    def report(self, name: str) -> None:
        self.counts["reports"] += 1
        self._deliver(name, self.instances[name].report())

    def _tick(self) -> None:
        self._timed(partial(self._scheduler.tick, self.now))
        self.after(TICK_S, self._tick)

    def _deliver(self, sender: str, message: Message) -> None:
        self._timed(partial(self._scheduler.handle, sender, message, self.now))

    def _timed(self, decide: Callable[[], list[Action]]) -> None:
        began = time.process_time()
        actions = decide()
        self.cpu_s += time.process_time() - began
        for action in actions:
            assert isinstance(action, Send)
            self.after(0, partial(self._obey, action.to, action.message))

    def _obey(self, name: str, message: Message) -> None:
        match message:
            case Place(request, attempt, replaces=None):
                self.counts.update(placements=1, fetches=bool(message.source))
                self._deliver(GATEWAY, PlaceAck(attempt, started=True))
                self._start(message, self._queued.pop(request))
            case Place(_, attempt):  # The stand-ins can't migrate a running request.
                self._deliver(GATEWAY, PlaceAck(attempt, started=False))
            case ExportPrefix(attempt, prefix):
                tokens = None
                if idle := self.instances[name].idle.get(prefix):
                    self._exported[attempt], used_at = idle
                    tokens = PrefixTokens(b"", b"", idle[0].tokens, self.now - used_at)
                self._deliver(name, PrefixExported(attempt, tokens))
            case ImportPrefix(attempt, PrefixTokens(idle_s=idle_s)):
                self.counts["moves"] += 1
                self.instances[name].acknowledge(attempt)
                self.instances[name].keep(self._exported.pop(attempt), self.now, idle_s)
                self.report(name)
            case DemotePrefix(prefix):
                self.instances[name].evict(prefix)
                self.report(name)
            case _:
                raise AssertionError(f"The scheduler sent {message}.")

"""Processes and links in virtual time, which fail as real ones do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvferry.protocol.actions import TICK_S, Action, Role, Send
from kvferry.protocol.follower import Follower
from kvferry.protocol.messages import Closed, Hello, Message
from kvferry.simulator.clock import Clock

R = TypeVar("R", bound=Role)

_REDIAL_S = 0.05


@dataclass(eq=False)
class _Link:
    is_cut: bool = False
    arrives_at: dict[str, float] = field(default_factory=dict)


class Node(Generic[R]):
    """A process that hosts one role."""

    def __init__(
        self, network: "Network", hello: Hello, role: R, on_action: Callable[[Action], None]
    ) -> None:
        self.name = hello.name
        self.hello = hello
        self.role = role
        self.is_alive = True
        self.frozen_at: float | None = None
        self.links: dict[str, tuple[Node[Any], _Link]] = {}
        self._follower = Follower(role, is_instance=hello.instance is not None)
        self._greeted: set[str] = set()
        self._network = network
        self._clock = network.clock
        self._on_action = on_action
        self._backlog: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.after(TICK_S, self._tick)

    @property
    def is_awake(self) -> bool:
        return self.is_alive and self.frozen_at is None

    def after(self, delay_s: float, function: Callable[..., object], *args: Any) -> None:
        self._clock.after(delay_s, self.call, function, *args)

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Do something in this process: now, when it wakes, or never."""
        if self.frozen_at is not None:
            self._backlog.append((function, args))
        elif self.is_alive:
            function(*args)

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if not isinstance(action, Send):
                self._on_action(action)
                continue
            for name in self._follower.addressees(action):
                if name in self.links:
                    self._send(*self.links[name], action.message)

    def kill(self) -> None:
        self.is_alive, self.frozen_at = False, None
        for peer, link in self.links.values():
            self._send(peer, link, Closed())
        self.links.clear()

    def freeze(self) -> None:
        if self.is_awake:
            self.frozen_at = self._clock.now
            self._clock.after(self._network.heartbeat_timeout_s, self._be_missed, self.frozen_at)

    def wake(self) -> None:
        backlog, self._backlog, self.frozen_at = self._backlog, [], None
        for function, args in backlog:
            self.call(function, *args)

    def open(self, peer: "Node[Any]", link: _Link) -> None:
        if peer.name in self.links:
            self.hang_up(*self.links[peer.name])
        self.links[peer.name] = peer, link
        self._send(peer, link, self.hello)

    def hang_up(self, peer: "Node[Any]", link: _Link) -> None:
        if self.links.get(peer.name) != (peer, link):
            return
        del self.links[peer.name]
        self._send(peer, link, Closed())
        if peer.name in self._greeted:
            self._greeted.remove(peer.name)
            self.handle(peer.name, Closed())
        self._clock.after(_REDIAL_S, self._network.connect, self, peer)

    def handle(self, sender: str, message: Message) -> None:
        self.perform(self._follower.handle(sender, message, self._clock.now))

    def _send(self, peer: "Node[Any]", link: _Link, message: Message) -> None:
        time = self._clock.now + self._network.delay_s()
        time = link.arrives_at[peer.name] = max(time, link.arrives_at.get(peer.name, time))
        self._clock.at(time, peer.call, peer._receive, self, link, message)

    def _receive(self, peer: "Node[Any]", link: _Link, message: Message) -> None:
        if link.is_cut or self.links.get(peer.name) != (peer, link):
            return
        if isinstance(message, Closed):
            self.hang_up(peer, link)
            return
        self._greeted.add(peer.name)
        self.handle(peer.name, message)

    def _be_missed(self, frozen_at: float) -> None:
        if self.frozen_at == frozen_at:
            for peer, link in list(self.links.values()):
                peer.call(peer.hang_up, self, link)

    def _tick(self) -> None:
        self.perform(self.role.tick(self._clock.now))
        self.after(max(TICK_S, self._network.idle_until - self._clock.now), self._tick)


class Network:
    def __init__(
        self, clock: Clock, delay_s: Callable[[], float], heartbeat_timeout_s: float
    ) -> None:
        self.clock = clock
        self.delay_s = delay_s
        self.heartbeat_timeout_s = heartbeat_timeout_s
        self.idle_until = 0.0
        """Nothing will need a tick before then. A trace may have days between its requests."""
        self._cut_until: dict[frozenset[str], float] = {}

    def reaches(self, one: Node[Any], other: Node[Any]) -> bool:
        pair = frozenset((one.name, other.name))
        return one.is_awake and other.is_awake and self.clock.now >= self._cut_until.get(pair, 0)

    def connect(self, one: Node[Any], other: Node[Any]) -> None:
        """Link two nodes as soon as that is possible, and again whenever the link breaks."""
        has_link = one.links.get(other.name, (None,))[0] is other
        if has_link or not (one.is_alive and other.is_alive):
            return
        if not self.reaches(one, other):
            self.clock.after(_REDIAL_S, self.connect, one, other)
            return
        link = _Link()
        one.open(other, link)
        other.open(one, link)

    def cut(self, one: Node[Any], other: Node[Any], for_s: float) -> None:
        """Drop everything between two nodes. Each finds out by itself, `one` first."""
        self._cut_until[frozenset((one.name, other.name))] = self.clock.now + for_s
        for lateness, (near, far) in enumerate(((one, other), (other, one))):
            if far.name in near.links:
                peer, link = near.links[far.name]
                link.is_cut = True
                near.after(self.heartbeat_timeout_s * (1 + lateness / 5), near.hang_up, peer, link)

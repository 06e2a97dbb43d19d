"""Which of several schedulers a gateway or an instance follows. No election is needed.

Each follows the earliest that it has a link to. A scheduler's state is soft, and an instance has
the last word on its blocks, so it does no harm if a partition makes them choose differently.
"""

from collections.abc import Iterable, Mapping

from kvferry.protocol.actions import Action, Role, Send
from kvferry.protocol.messages import SCHEDULER, Closed, FollowsAnother, Hello, Load, Message


def earliest(peers: Mapping[str, Hello]) -> str | None:
    return min(peers, key=lambda name: (peers[name].stamp, name), default=None)


class Follower:
    """Stands between a role and its links, so that the role sees one scheduler: `SCHEDULER`."""

    def __init__(self, role: Role, *, is_instance: bool = False) -> None:
        self._role = role
        self._is_instance = is_instance
        self._schedulers: dict[str, Hello] = {}
        self._leader: str | None = None

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        if sender in self._schedulers:
            if isinstance(message, Closed):
                del self._schedulers[sender]
                return self._choose(now)
            return self._role.handle(SCHEDULER, message, now) if sender == self._leader else []
        if not isinstance(message, Hello) or message.stamp is None:
            return self._role.handle(sender, message, now)
        self._schedulers[sender] = message
        if earliest(self._schedulers) == sender:
            return self._choose(now)
        whole_load = self._role.handle(SCHEDULER, message, now) if self._is_instance else []
        return [Send(sender, FollowsAnother(True)), *whole_load]

    def addressees(self, send: Send) -> Iterable[str]:
        """Every scheduler hears of load, so that any can place requests at once."""
        if send.to != SCHEDULER:
            return (send.to,)
        if isinstance(send.message, Load):
            return self._schedulers
        return (self._leader,) if self._leader else ()

    def _choose(self, now: float) -> list[Action]:
        old, new = self._leader, earliest(self._schedulers)
        self._leader, actions = new, list[Action]()
        if old == new:
            return []
        if new:
            actions.append(Send(new, FollowsAnother(False)))
        if old:
            actions.append(Send(old, FollowsAnother(True)))
            actions += self._role.handle(SCHEDULER, Closed(), now)
        return actions + (self._role.handle(SCHEDULER, self._schedulers[new], now) if new else [])

"""The shape of a role's decisions: messages and the time go in, actions come out.

Whoever hosts a role, on real sockets or in virtual time, carries the actions out in order.
"""

from typing import Protocol

from msgspec import Struct

from kvferry.protocol.messages import Message

TICK_S = 0.05
"""How often a host lets its role look at the clock."""


class Action(Struct, frozen=True):
    pass


class Send(Action, frozen=True):
    """Without a link to `to`, nothing happens: the role has had, or will get, `Closed`."""

    to: str
    message: Message


class Role(Protocol):
    def handle(self, sender: str, message: Message, now: float) -> list[Action]: ...

    def tick(self, now: float) -> list[Action]: ...

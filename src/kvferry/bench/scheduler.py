"""How fast the scheduler alone places requests on a large, busy cluster."""

import time
from collections import deque
from random import Random

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.block_hashes import HashChain, blocks_for
from kvferry.protocol.messages import (
    VERSION,
    ConnectedTo,
    Hello,
    Load,
    Message,
    Place,
    PlaceAck,
    Submit,
)
from kvferry.protocol.types import Capacity, InstanceInfo, Phase, Presence, Resident
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.workloads.synthetic import generate

_RESIDENTS = 16
_RATE = 5000
_CAPACITY = Capacity(2588, 16, 1, 256, 2048)


def placements_per_s(policy: str, instances: int, placements: int) -> float:
    """The CPU time covers each `Submit`, its `PlaceAck`, the `Load` that follows, and ticks."""
    settings, random = SchedulerSettings(), Random(0)
    scheduler = Scheduler(settings, make_policy(policy, settings), first_attempt=0)
    residents = {str(index): deque[Resident](maxlen=_RESIDENTS) for index in range(instances)}
    spent_s = now = 0.0

    def tell(sender: str, message: Message | None) -> list[Action]:
        nonlocal spent_s
        began = time.process_time()
        actions = scheduler.handle(sender, message, now) if message else scheduler.tick(now)
        spent_s += time.process_time() - began
        return actions

    def report(name: str, counted: list[int], prefix_checkpoints: list[bytes]) -> None:
        held = sum(
            blocks_for(resident.tokens, _CAPACITY.block_size) for resident in residents[name]
        )
        tell(
            name,
            Load(
                held,
                0,
                list(residents[name]),
                counted,
                dict.fromkeys(prefix_checkpoints, Presence.HELD),
            ),
        )

    def resident(attempt: int, tokens: int) -> Resident:
        return Resident(f"r{attempt}", attempt, "g", Phase.RUNNING, tokens, 1, 0, 0.0, False)

    tell("g", ConnectedTo(frozenset(residents)))
    for name, here in residents.items():
        tell(name, Hello(VERSION, "", name, InstanceInfo(_CAPACITY, name)))
        here.extend(resident(-1, random.randint(100, 1500)) for _ in range(_RESIDENTS))
        report(name, [], [])

    spent_s = 0.0
    for number, arrival in enumerate(generate("chat", _RATE, placements, seed=1)):
        if int(arrival.arrival_s * 20) > int(now * 20):
            tell("", None)
        now = arrival.arrival_s
        tokens = [0] * 64 + arrival.prompt(number)  # All share a system prompt, as in real traffic.
        prefix_checkpoints = HashChain(b"", tokens, _CAPACITY.block_size).prefix_checkpoints()
        (sent,) = tell("g", Submit(f"r{number}", len(tokens), 0, 0.0, prefix_checkpoints))
        assert isinstance(sent, Send)
        place = sent.message
        assert isinstance(place, Place)
        tell("g", PlaceAck(place.attempt, started=True))
        residents[place.instance].append(resident(place.attempt, len(tokens)))
        report(place.instance, [place.attempt], [key for key, _ in prefix_checkpoints])
    return placements / spent_s

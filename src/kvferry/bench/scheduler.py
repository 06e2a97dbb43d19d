"""`kvferry bench scheduler`: how fast the scheduler alone places requests on a busy cluster."""

import argparse
import time
from collections import deque
from random import Random

from kvferry.bench.harness import report
from kvferry.cli.tables import table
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


def bench_scheduler(args: argparse.Namespace) -> None:
    """Time the scheduler alone."""
    headers = "instances", "placements a CPU-second"
    rows = [(size, round(placements_per_s("ferry", size, 20_000))) for size in (16, 1000)]
    figures = {"placements": [dict(zip(headers, row, strict=True)) for row in rows]}
    report(args.json, figures, (table(headers, rows), ""))


def placements_per_s(policy: str, instances: int, placements: int) -> float:
    """The CPU time covers each `Submit`, its `PlaceAck`, the `Load` that follows, and ticks."""
    settings, random = SchedulerSettings(), Random(0)
    scheduler = Scheduler(settings, make_policy(policy, settings), first_attempt=0)
    residents = {str(index): deque[Resident](maxlen=_RESIDENTS) for index in range(instances)}
    spent_s = now = 0.0

    def deliver(sender: str, message: Message | None) -> list[Action]:
        nonlocal spent_s
        began = time.process_time()
        actions = scheduler.handle(sender, message, now) if message else scheduler.tick(now)
        spent_s += time.process_time() - began
        return actions

    def send_load(name: str, counted: list[int], checkpoints: list[bytes]) -> None:
        held = sum(blocks_for(one.tokens, _CAPACITY.block_size) for one in residents[name])
        cached = dict.fromkeys(checkpoints, Presence.HELD)
        deliver(name, Load(held, 0, list(residents[name]), counted, cached))

    def resident(attempt: int, tokens: int) -> Resident:
        return Resident(f"r{attempt}", attempt, "g", Phase.RUNNING, tokens, 1, 0, 0.0, False)

    deliver("g", ConnectedTo(frozenset(residents)))
    for name, here in residents.items():
        deliver(name, Hello(VERSION, "", name, InstanceInfo(_CAPACITY, name)))
        here.extend(resident(-1, random.randint(100, 1500)) for _ in range(_RESIDENTS))
        send_load(name, [], [])

    spent_s = 0.0
    for number, arrival in enumerate(generate("chat", _RATE, placements, seed=1)):
        if int(arrival.arrival_s * 20) > int(now * 20):
            deliver("", None)
        now = arrival.arrival_s
        tokens = [0] * 64 + arrival.prompt(number)  # All share a system prompt, as in real traffic.
        checkpoints = HashChain(b"", tokens, _CAPACITY.block_size).prefix_checkpoints()
        (sent,) = deliver("g", Submit(f"r{number}", len(tokens), 0, 0.0, checkpoints))
        assert isinstance(sent, Send)
        place = sent.message
        assert isinstance(place, Place)
        deliver("g", PlaceAck(place.attempt, started=True))
        residents[place.instance].append(resident(place.attempt, len(tokens)))
        send_load(place.instance, [place.attempt], [block_hash for block_hash, _ in checkpoints])
    return placements / spent_s

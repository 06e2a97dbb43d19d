"""Short chats and long agent turns, each of which keeps a cluster busy."""

from functools import partial
from itertools import count
from random import Random

from kvferry.bench.scheduler.cluster import COSTS, TimedCluster
from kvferry.bench.scheduler.instance import BLOCK_SIZE, HashedHistory
from kvferry.protocol.messages import Place
from kvferry.protocol.types import Capacity, Phase
from kvferry.simulator.workloads.synthetic import generate

_CHAT_CAPACITY = Capacity(2588, BLOCK_SIZE, 1, 256, 2048)
_CHAT_RATE = 5000
_CHAT_SYSTEM_TOKENS = 64
_RESIDENTS = 16

_AGENT_CAPACITY = Capacity(33_600, BLOCK_SIZE, 1, 256, 2048)
_AGENT_SYSTEM_TOKENS = 10_000
_SESSIONS = 4
_MEAN_TURNS = 100
_MEAN_THINK_S = 2.0


def chats(policy: str, instances: int, placements: int) -> TimedCluster:
    """Each takes the place of its instance's oldest request, which leaves an idle prefix."""
    random, earlier = Random(0), count(-2, -1)

    def start(place: Place, history: HashedHistory) -> None:
        instance = cluster.instances[place.instance]
        instance.keep(instance.release(next(iter(instance.running))), cluster.now)
        instance.run(place.attempt, history)
        cluster.report(place.instance)

    def chat(number: int, tokens: int) -> HashedHistory:
        return HashedHistory(number, _CHAT_SYSTEM_TOKENS + tokens, _CHAT_SYSTEM_TOKENS)

    cluster = TimedCluster(policy, instances, placements, _CHAT_CAPACITY, start)
    for instance in cluster.instances.values():
        for _ in range(_RESIDENTS):
            instance.run(number := next(earlier), chat(number, random.randint(100, 1500)))
            instance.keep(chat(next(earlier), random.randint(100, 1500)), 0.0)
    for number, arrival in enumerate(generate("chat", _CHAT_RATE, placements, seed=1)):
        history = chat(number, arrival.prompt_tokens)
        cluster.after(arrival.arrival_s, partial(cluster.submit, history))
    return cluster


def agent_turns(policy: str, instances: int, placements: int) -> TimedCluster:
    """Sessions of about 100,000 tokens fill most of the cache. One that ends is replaced."""
    random, conversations = Random(0), count()
    prefills_end = dict.fromkeys(map(str, range(instances)), 0.0)

    def new_session() -> HashedHistory:
        return HashedHistory(
            next(conversations), random.randint(80_000, 120_000), _AGENT_SYSTEM_TOKENS
        )

    def think(history: HashedHistory) -> None:
        if random.random() < 1 / _MEAN_TURNS:
            history = new_session()
        following = history._replace(tokens=history.tokens + random.randint(50, 1000))
        cluster.after(random.expovariate(1 / _MEAN_THINK_S), partial(cluster.submit, following))

    def start(place: Place, history: HashedHistory) -> None:
        local = cluster.instances[place.instance].cached_tokens(history)
        there = cluster.instances[place.source or place.instance].cached_tokens(history)
        if there > local:
            note(place, history, local, Phase.ARRIVING)
            cluster.after(COSTS.fetch_s(there - local), partial(prefill, place, history, there))
        else:
            prefill(place, history, local)

    def prefill(place: Place, history: HashedHistory, cached: int) -> None:
        note(place, history, cached)
        begins_at = max(cluster.now, prefills_end[place.instance])
        prefills_end[place.instance] = ends_at = begins_at + COSTS.prefill_s(cached, history.tokens)
        cluster.after(ends_at - cluster.now, partial(decode, place, history))

    def decode(place: Place, history: HashedHistory) -> None:
        note(place, history, history.tokens - 1)
        steps = random.randint(20, 150)
        cluster.after(steps * COSTS.decode_s(history.tokens), partial(finish, place))

    def finish(place: Place) -> None:
        instance = cluster.instances[place.instance]
        instance.keep(history := instance.release(place.attempt), cluster.now)
        cluster.report(place.instance)
        think(history)

    def note(
        place: Place, history: HashedHistory, computed: int, phase: Phase = Phase.RUNNING
    ) -> None:
        instance = cluster.instances[place.instance]
        instance.run(place.attempt, history, history.tokens - computed, phase)
        cluster.report(place.instance)

    cluster = TimedCluster(policy, instances, placements, _AGENT_CAPACITY, start)
    for instance in cluster.instances.values():
        for _ in range(_SESSIONS + random.randint(-1, 1)):
            instance.keep(session := new_session(), 0.0)
            think(session)
    return cluster

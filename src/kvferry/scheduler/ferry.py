"""The default policy: bind late, choose by cost, make room, and migrate before preempting.

Memory is counted in steps and ratios, never in bytes, so the constants carry over between machines.
"""

from collections.abc import Iterator
from itertools import islice

from kvferry.protocol.messages import Resident
from kvferry.scheduler.policy import Assign, Evict, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import Cluster, InstanceView

# Headroom is measured in the steps that every request could take before the blocks ran out.
SHED_STEPS = 12
"""With less, an instance sheds requests."""
LAND_STEPS = 14
"""A migration leaves its destination this much, and so doesn't cause the next one."""
ADMIT_STEPS = 16
"""A new request leaves its instance this much..."""
CLUSTER_STEPS = 20
"""...and the cluster as a whole this much, so that whoever has to shed finds a taker."""

SIZE_BIAS = 0.3
"""The queue is served by wait / size ** this. At 0 it would be first come, first served."""
PASSING = 2.0
"""A request that fits nowhere is passed by at most this many times its own tokens."""

URGENT_WAIT_S = 0.5
"""Room usually frees up sooner. After this, a request takes it from less urgent ones."""

CANDIDATES = 8
"""A decision looks at this many of the roomiest instances, and as many that hold the prefix."""
WINDOW = 256
"""How much of the queue is looked at."""


class Ferry(Policy):
    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._passed: dict[Queued, int] = {}
        self._clearing: tuple[InstanceView, Queued] | None = None
        """The first request that fits nowhere, and the instance that is being cleared for it."""

    def place(self, cluster: Cluster, now: float) -> Iterator[Assign]:
        self._passed = {q: n for q, n in self._passed.items() if q.request in cluster.queue}
        self._clearing = None
        blocked: list[Queued] = []
        allowance = float("inf")  # the most tokens that may still pass those who are blocked
        for queued in _in_turn(cluster, now):
            if queued.tokens <= allowance and (to := self._cheapest(cluster, queued)):
                allowance -= queued.tokens
                for waiter in blocked:
                    self._passed[waiter] = self._passed.get(waiter, 0) + queued.tokens
                yield Assign(queued, to)
                continue
            if not self._clearing:
                if not (nearest := _nearest_fit(cluster, queued)):
                    continue  # No amount of room would help it, so it holds nobody up.
                self._clearing = nearest, queued
            blocked.append(queued)
            own_allowance = PASSING * queued.tokens - self._passed.get(queued, 0)
            if (allowance := min(allowance, own_allowance, queued.tokens - 1)) < 1:
                return

    def rebalance(self, cluster: Cluster, now: float) -> Iterator[Move | Evict]:
        for source in cluster.instances.values():
            if source.requests > 1 and source.room + source.leaving_blocks < _headroom(
                source, SHED_STEPS
            ):
                yield from _shed(cluster, source, _headroom(source, LAND_STEPS))
        if self._clearing and self._clearing[1].request in cluster.queue:
            source, queued = self._clearing
            wanted_room = source.blocks_for(queued.tokens) + _admission_headroom(source, queued)
            yield from _shed(cluster, source, wanted_room)
            if now - queued.arrival > URGENT_WAIT_S:
                yield from _evict_for(queued, source, wanted_room)

    def _cheapest(self, cluster: Cluster, queued: Queued) -> InstanceView | None:
        roomiest = list(islice(cluster.with_seats(queued.gateway), CANDIDATES))
        kept = self._clearing[0] if self._clearing else None

        def may_take(instance: InstanceView) -> bool:
            return instance is not kept and instance.fits(
                queued.tokens, _admission_headroom(instance, queued)
            )

        def cost(instance: InstanceView) -> float:
            # A prefill holds up the whole batch, and the room left is all that it can grow in.
            prefill = instance.prefill_tokens + queued.tokens - instance.cached_tokens(queued)
            room_left = instance.room - instance.blocks_for(queued.tokens)
            return prefill * (instance.requests + 1) / (room_left + 1)

        if not roomiest:
            return None
        totals, is_ordinary = cluster.totals, queued.priority >= 0
        is_tight = totals.spare_tokens - queued.tokens < totals.requests * CLUSTER_STEPS
        if is_tight and is_ordinary and roomiest[0].requests:
            return None
        candidates = filter(may_take, roomiest + cluster.holding_prefix(queued, CANDIDATES))
        return min(candidates, key=cost, default=None)


def _headroom(instance: InstanceView, steps: int) -> float:
    """In blocks, with one more request there. A request that is alone may fill its instance."""
    return (
        (instance.requests + 1) * steps / instance.capacity.block_size if instance.requests else 0
    )


def _admission_headroom(instance: InstanceView, queued: Queued) -> float:
    guards_urgent = instance.top_priority < queued.priority
    return _headroom(instance, 2 * ADMIT_STEPS if guards_urgent else ADMIT_STEPS)


def _in_turn(cluster: Cluster, now: float) -> list[Queued]:
    """A small request gains on a large one, but only by a factor, so that nobody starves."""
    # A request will hold more than its prompt. What the running ones hold is the best guess at it.
    typical = max(0, cluster.totals.taken_tokens) / max(1, cluster.totals.requests)
    return sorted(
        islice(cluster.queue, WINDOW),
        key=lambda q: (q.priority, (q.arrival - now) / (q.tokens + typical) ** SIZE_BIAS),
    )


def _nearest_fit(cluster: Cluster, queued: Queued) -> InstanceView | None:
    able = (
        instance for instance in cluster.by_room(queued.gateway) if instance.holds(queued.tokens)
    )
    return max(islice(able, 2 * CANDIDATES), key=lambda i: i.room + i.leaving_blocks, default=None)


def _shed(cluster: Cluster, source: InstanceView, wanted_room: float) -> Iterator[Move]:
    """Free that much with few and small migrations, as far as others have room."""
    movable = sorted(source.movable(), key=lambda resident: resident.tokens)
    while movable and (short := wanted_room - source.room - source.leaving_blocks) > 0:
        takers = {
            gateway: _taker(cluster, gateway, source) for gateway in {r.gateway for r in movable}
        }
        moves = [
            Move(r, source, to) for r in movable if (to := takers[r.gateway]) and _lands(r, to)
        ]
        if not moves:
            return
        enough = (move for move in moves if source.blocks_for(move.resident.tokens) >= short)
        move = next(enough, moves[-1])
        movable.remove(move.resident)
        yield move


def _evict_for(queued: Queued, source: InstanceView, wanted_room: float) -> list[Evict]:
    """The least urgent and youngest, if evicting them is enough to let `queued` in."""
    short = wanted_room - source.room - source.leaving_blocks
    needs_seat = source.requests - len(source.departing) >= source.capacity.max_sequences
    victims: list[Evict] = []
    for resident in sorted(source.movable(), key=lambda r: (-r.priority, r.age_s)):
        if (short <= 0 and not needs_seat) or resident.priority <= queued.priority:
            break
        victims.append(Evict(resident, source))
        short, needs_seat = short - source.blocks_for(resident.tokens), False
    # With nobody left to grow, there is no headroom to keep.
    return victims if short <= 0 or len(victims) == source.requests else []


def _taker(cluster: Cluster, gateway: str, source: InstanceView) -> InstanceView | None:
    others = (i for i in islice(cluster.with_seats(gateway), CANDIDATES) if i is not source)
    return max(others, key=lambda i: i.room - _headroom(i, LAND_STEPS), default=None)


def _lands(resident: Resident, to: InstanceView) -> bool:
    return to.fits(resident.tokens, _headroom(to, LAND_STEPS))

"""The default rules of other routers, on the same view and mechanism as ours.

All of them dispatch a request at once, leave it to wait on its instance, and never migrate it.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import NamedTuple

from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.messages import Load
from kvferry.protocol.types import Phase
from kvferry.scheduler.policies.base import Assign, Move, Policy
from kvferry.scheduler.queue import Queued
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.scheduler.view import Cluster, InstanceView

_DYNAMO_HOST_CREDIT = 0.75

_LLMD_QUEUE_WEIGHT, _LLMD_KV_WEIGHT, _LLMD_PREFIX_WEIGHT = 2, 2, 3
_LLMD_SATURATED_WAITING = 5
_LLMD_SATURATED_KV = 0.8
_LLMD_AFFINITY_SHARE = 0.8
_LLMD_MAX_PENALTY_S = 18.0

_SGLANG_MATCH_SHARE = 0.3
_SGLANG_IMBALANCE_REQUESTS = 64
_SGLANG_IMBALANCE_RATIO = 1.5

_CALIBRATION_TOKENS = 2048
"""llm-d has one peak prefill rate for all contexts. Ours is that of a prompt of this length."""


class _Prompt(NamedTuple):
    tokens: int
    uncached_tokens: float
    prefix_checkpoints: list[tuple[BlockHash, int]]


class _InFlight:
    """A router's own account of the requests that it has sent to one instance."""

    def __init__(self) -> None:
        self.prompts: dict[int, _Prompt] = {}
        self.uncached_tokens = 0.0
        """A router can't see a prefill's progress, so a prompt counts until its first token."""
        self.distinct_tokens = 0
        """Of the prompts, with each shared prefix counted once."""
        self._hashes: set[BlockHash] = set()
        self._as_of: tuple[Load, list[int]] | None = None

    def shared_tokens(self, checkpoints: list[tuple[BlockHash, int]]) -> int:
        if not checkpoints or checkpoints[0][0] not in self._hashes:
            return 0
        return next(tokens for hash, tokens in reversed(checkpoints) if hash in self._hashes)

    def add(self, attempt: int, prompt: _Prompt) -> None:
        self._as_of = None
        self.prompts[attempt] = prompt
        self.distinct_tokens += prompt.tokens - self.shared_tokens(prompt.prefix_checkpoints)
        self._hashes.update(hash for hash, _ in prompt.prefix_checkpoints)

    def update(self, instance: InstanceView) -> None:
        """Forget requests that have ended, and take on those that a drain or a handoff brought."""
        reserved = list(instance.reserved)
        if self._as_of and self._as_of[0] is instance.load and self._as_of[1] == reserved:
            return
        present = {a: (d.tokens, d.uncomputed_tokens) for a, d in instance.reserved.items()}
        for resident in instance.residents:
            if resident.phase is not Phase.STOPPED:
                present[resident.attempt] = resident.tokens, resident.uncomputed_tokens
        if present.keys() != self.prompts.keys():
            known, self.prompts, self._hashes, self.distinct_tokens = self.prompts, {}, set(), 0
            for attempt, (tokens, uncomputed) in present.items():
                self.add(attempt, known.get(attempt) or _Prompt(tokens, uncomputed, []))
        self.uncached_tokens = sum(
            prompt.uncached_tokens
            for attempt, prompt in self.prompts.items()
            if present[attempt][0] <= prompt.tokens
        )
        self._as_of = instance.load, reserved


class _Router(Policy):
    stays = True

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._random = Random(0)
        self._in_flight: dict[InstanceView, _InFlight] = {}

    def place(self, cluster: Cluster, now: float) -> Iterator[Assign]:
        for queued in cluster.queue:
            able = [i for i in cluster.open_to(queued.gateway) if i.can_ever_fit(queued.tokens)]
            if not able:
                continue
            for instance in able:
                if instance not in self._in_flight:
                    self._in_flight[instance] = _InFlight()
                self._in_flight[instance].update(instance)
            to = self._choose(queued, able)
            uncached = queued.tokens - self._hit_tokens(queued, to)
            yield Assign(queued, to)
            attempt = next(reversed(to.reserved))
            prompt = _Prompt(queued.tokens, uncached, queued.prefix_checkpoints)
            self._in_flight[to].add(attempt, prompt)

    def rebalance(self, cluster: Cluster, now: float) -> Iterable[Move]:
        for gone in self._in_flight.keys() - cluster.instances.values():
            del self._in_flight[gone]
        return ()

    @abstractmethod
    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView: ...

    def _hit_tokens(self, queued: Queued, instance: InstanceView) -> float:
        """llm-d and SGLang index a prompt as they send it, before its instance has cached it."""
        sent = self._in_flight[instance].shared_tokens(queued.prefix_checkpoints)
        return max(sent, instance.cached_tokens(queued))

    def _lowest(
        self, instances: list[InstanceView], cost: Callable[[InstanceView], float]
    ) -> InstanceView:
        costs = [cost(instance) for instance in instances]
        least = min(costs)
        return self._random.choice([i for i, c in zip(instances, costs, strict=True) if c == least])


class Dynamo(_Router):
    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView:
        def cost(instance: InstanceView) -> float:
            sent = self._in_flight[instance]
            prefill = sent.uncached_tokens + queued.tokens - self._hit_tokens(queued, instance)
            unshared = queued.tokens - sent.shared_tokens(queued.prefix_checkpoints)
            return prefill + sent.distinct_tokens + unshared

        return self._lowest(instances, cost)

    def _hit_tokens(self, queued: Queued, instance: InstanceView) -> float:
        """Dynamo learns of cached blocks only from its engines' events."""
        device = instance.device_tokens(queued)
        return device + _DYNAMO_HOST_CREDIT * (instance.cached_tokens(queued) - device)


class _Scrape(NamedTuple):
    waiting: int = 0
    kv_usage: float = 0.0


class _ScrapingRouter(_Router):
    """llm-d reads its instances' metrics every 50 ms, and is blind to changes in between."""

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._scrapes: dict[InstanceView, _Scrape] = {}

    def rebalance(self, cluster: Cluster, now: float) -> Iterable[Move]:
        self._scrapes = {
            i: _Scrape(i.waiting, i.load.blocks_held / i.capacity.blocks)
            for i in cluster.instances.values()
        }
        return super().rebalance(cluster, now)

    def _scraped(self, instance: InstanceView) -> _Scrape:
        return self._scrapes.get(instance) or _Scrape()

    def _unsaturated(self, instances: list[InstanceView]) -> list[InstanceView]:
        """llm-d appends this filter to every profile. It passes all if it would pass none."""
        return [
            instance
            for instance in instances
            if (scrape := self._scraped(instance)).waiting < _LLMD_SATURATED_WAITING
            and scrape.kv_usage < _LLMD_SATURATED_KV
        ] or instances


class LlmD(_ScrapingRouter):
    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView:
        instances = self._unsaturated(instances)
        queues = [self._scraped(instance).waiting for instance in instances]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(instance: InstanceView) -> float:
            waiting, kv_usage = self._scraped(instance)
            return (
                _LLMD_QUEUE_WEIGHT * ((longest - waiting) / spread if spread else 1)
                + _LLMD_KV_WEIGHT * (1 - kv_usage)
                + _LLMD_PREFIX_WEIGHT * self._hit_tokens(queued, instance) / queued.tokens
            )

        return self._lowest(instances, lambda instance: -score(instance))


class LlmDAffinity(_ScrapingRouter):
    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView:
        hits = {instance: self._hit_tokens(queued, instance) for instance in instances}
        enough = _LLMD_AFFINITY_SHARE * queued.tokens
        sticky = [instance for instance in instances if hits[instance] >= enough]
        others = [instance for instance in instances if hits[instance] < enough]
        if sticky and others and self._wait_s(sticky) - self._wait_s(others) <= _LLMD_MAX_PENALTY_S:
            instances = sticky
        return self._lowest(
            self._unsaturated(instances),
            lambda i: self._in_flight[i].uncached_tokens + queued.tokens - hits[i],
        )

    def _wait_s(self, instances: list[InstanceView]) -> float:
        """Until the first of them has computed the prompts that it has been sent."""
        return min(
            self._in_flight[instance].uncached_tokens
            * instance.costs.prefill_s(0, _CALIBRATION_TOKENS)
            / _CALIBRATION_TOKENS
            for instance in instances
        )


class SGLang(_Router):
    def _choose(self, queued: Queued, instances: list[InstanceView]) -> InstanceView:
        loads = {instance: len(self._in_flight[instance].prompts) for instance in instances}
        most, least = max(loads.values()), min(loads.values())
        if most - least <= _SGLANG_IMBALANCE_REQUESTS or most <= least * _SGLANG_IMBALANCE_RATIO:
            hits = {instance: self._hit_tokens(queued, instance) for instance in instances}
            if (longest := max(hits.values())) > _SGLANG_MATCH_SHARE * queued.tokens:
                instances = [instance for instance in instances if hits[instance] == longest]
        return self._lowest(instances, loads.__getitem__)

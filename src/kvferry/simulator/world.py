"""A whole cluster in virtual time. Every decision in it is made by the production code."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec.structs import replace

from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.engine import SimEngine
from kvferry.engines.sim.profile import Profile
from kvferry.engines.step_engine import Chunk
from kvferry.gateway.state.attempts import Ended, MigrationResult, Request
from kvferry.gateway.state.request_manager import RequestManager
from kvferry.gateway.state.request_state import RequestState
from kvferry.gateway.state.settings import RequestSettings
from kvferry.protocol.actions import Action
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.control import Membership
from kvferry.protocol.errors import Failure
from kvferry.protocol.messages import SCHEDULER, VERSION, Hello
from kvferry.protocol.types import LoraAdapter, PdRole, Pool, Reason, Unit
from kvferry.rpc.settings import LinkSettings
from kvferry.scheduler.drain import ReportEmptied
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.pools import PoolSchedulers
from kvferry.scheduler.scaling import InstanceCounts, next_pd_role
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.simulator.clock import Clock
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.network import Network, Node
from kvferry.simulator.store import VirtualStore, VirtualStoreSettings

VOCAB_SIZE = 32_000
ONLY_POOL = Pool()


def _steady_delay_s() -> float:
    return 0.0002


@dataclass(frozen=True)
class WorldSettings:
    profile: Profile
    policy: str = "ferry"
    scheduling: SchedulerSettings = field(default_factory=SchedulerSettings)
    requests: RequestSettings = field(default_factory=RequestSettings)
    delay_s: Callable[[], float] = _steady_delay_s
    """How long a message takes."""
    engine: EngineSettings = field(default_factory=EngineSettings)
    vocab_size: int = VOCAB_SIZE
    size: SizeSettings = field(default_factory=SizeSettings)
    store: VirtualStoreSettings = field(default_factory=VirtualStoreSettings)
    schedulers: int = 1


@dataclass(frozen=True)
class SimulatedModel:
    name: str
    profile: Profile
    engine: EngineSettings
    size: SizeSettings
    sizes: InstanceCounts
    adapter_names: tuple[str, ...] = ()

    @classmethod
    def only(cls, settings: WorldSettings, instances: int) -> "SimulatedModel":
        sizes = InstanceCounts.of(instances, 0, settings.size, settings.scheduling)
        return cls("", settings.profile, settings.engine, settings.size, sizes)

    @property
    def first_pool(self) -> Pool:
        return Pool(self.name, self.name)

    @property
    def longest(self) -> int:
        return min(self.profile.longest, self.engine.max_model_len or self.profile.longest)

    def adapter(self, name: str) -> LoraAdapter | None:
        """It has no files, and its name stands for its weights."""
        return LoraAdapter(name, self.name, "", name) if name in self.adapter_names else None


class World:
    manager_class = RequestManager
    scheduler_class: type[Node[PoolSchedulers]] = Node

    def __init__(
        self,
        settings: WorldSettings,
        instances: Iterable[str],
        gateways: Iterable[str] = ("g",),
        kind: type[VirtualInstance] = VirtualInstance,
    ) -> None:
        self._kind = kind
        self.settings = settings
        self.clock = Clock()
        self.network = Network(self.clock, settings.delay_s, LinkSettings.heartbeat_timeout_s)
        self.store: VirtualStore | None = None
        if settings.store.kv_store_gb:
            self.store = VirtualStore(settings.store, settings.profile.block_bytes)
        self.instances: dict[str, VirtualInstance] = {}
        self.gateways: dict[str, Node[RequestManager]] = {}
        self.endings = Counter[str]()
        self.migrations: dict[str, str | None] = {}
        """The answers to `migrate`, by request: None, or why it didn't move."""
        self._gateway_of: dict[str, Node[RequestManager]] = {}
        self._membership = Membership()
        self._stamps = count()
        self.schedulers: dict[str, Node[PoolSchedulers]] = {}
        for _ in range(settings.schedulers):
            self._start_scheduler()
        for name in gateways:
            manager = self.manager_class(settings.requests)
            self.gateways[name] = Node(self.network, Hello(VERSION, "", name), manager, self._act)
            for scheduler in self.schedulers.values():
                self.network.connect(self.gateways[name], scheduler)
        self._populate(instances)
        self.run_for(0.01)

    @property
    def scheduler(self) -> Node[PoolSchedulers]:
        """The earliest."""
        return next(iter(self.schedulers.values()))

    def node(self, name: str) -> Node[Any]:
        if name == SCHEDULER:
            return self.scheduler
        return self.schedulers.get(name) or self.gateways.get(name) or self.instances[name]

    def add_instance(self, name: str, unit: Unit | None = None, pool: Pool = ONLY_POOL) -> None:
        unit = unit or Unit(name)
        instance = self.instances[name] = self._kind(
            self.network, name, unit, self._engine_for(pool), self.instances, self.store, pool
        )
        for peer in (*self.schedulers, *self.gateways):
            self.network.connect(self.node(peer), instance)

    def restart_scheduler(self, name: str | None = None) -> None:
        self.schedulers.pop(name or self.scheduler.name).kill()
        self._start_scheduler()
        self.publish(self._membership)

    def open(self, request: Request, gateway: str = "g", is_accepted: bool = False) -> RequestState:
        node = self._gateway_of[request.id] = self.gateways[gateway]
        state, actions = node.role.open(request, self.clock.now, is_accepted=is_accepted)
        node.perform(actions)
        return state

    def cancel(self, state: RequestState) -> None:
        node = self._gateway_of[state.request.id]
        node.perform(node.role.close(state.request.id, Failure("cancelled", "")))

    def migrate(self, state: RequestState, to: str | None = None) -> None:
        node = self._gateway_of[state.request.id]
        self.migrations.pop(state.request.id, None)
        node.perform(node.role.migrate(state.request.id, to))

    def drain(self, name: str) -> None:
        """The instance is killed once it is empty."""
        self.publish(Membership(leaving=self._membership.leaving | {name: Reason.DRAIN}))

    def publish(self, membership: Membership) -> None:
        def follow(node: Node[PoolSchedulers]) -> None:
            node.perform(node.role.follow(membership, self.clock.now))

        self._membership = membership
        for node in self.schedulers.values():
            node.after(0, follow, node)

    def run_until(self, condition: Callable[[], object], within_s: float = 600) -> None:
        deadline = self.clock.now + within_s
        while not condition():
            if self.clock.now > deadline:
                raise TimeoutError(f"It didn't happen in {within_s:g} s of virtual time.")
            self.clock.advance()

    def run_for(self, duration_s: float) -> None:
        end = self.clock.now + duration_s
        self.clock.at(end, lambda: None)
        while self.clock.now < end:
            self.clock.advance()

    def undisturbed(self, request: Request) -> list[int]:
        """The request's output on an engine of its own, with none of the cluster's code."""
        sampling, tokens, computed = request.sampling, list(request.prompt), 0
        blocks = list(range(blocks_for(len(tokens) + sampling.max_tokens, Profile().block_size)))
        engine = SimEngine(
            Profile(kv_blocks=len(blocks)), self.settings.vocab_size, EngineSettings()
        )
        for _ in range(sampling.max_tokens):
            chunk = Chunk(tokens, computed, len(tokens), blocks, len(request.prompt), sampling)
            chunk = replace(chunk, adapter=request.adapter and request.adapter.digest)
            computed = len(tokens)
            tokens += engine.compute([chunk])[0].tokens
            if tokens[-1] in sampling.stop_token_ids:
                break
        return tokens[len(request.prompt) :]

    def leftovers(self) -> list[str]:
        """Whatever is still reserved, held or queued. An idle cluster has nothing."""
        schedulers = [one for node in self.schedulers.values() for one in node.role.pools.values()]
        views = [view for one in schedulers for view in one.state.instances.values()]
        living = [instance for instance in self.instances.values() if instance.is_alive]
        amounts = {
            "requests queued": sum(one.state.queued for one in schedulers),
            "reservations": sum(len(one.reservations) for one in schedulers),
            "tenants' requests": sum(len(node.role.tenants) for node in self.schedulers.values()),
            "prefix fetches": sum(len(one.fetches) for one in schedulers),
            "blocks counted as taken": sum(abs(v.capacity.blocks - v.room) for v in views),
            "instances set aside for suspects": sum(bool(v.quarantined_for) for v in views),
            **{f"blocks held on {i.name}": i.role.pool.held for i in living},
            **{f"blocks swapped on {i.name}": i.role.pool.host.held for i in living},
            **{f"attempts on {i.name}": len(i.role.sequences) for i in living},
        }
        return [f"{amount:d} {what}" for what, amount in amounts.items() if amount]

    def _engine_for(self, pool: Pool) -> SimEngine:
        return SimEngine(self.settings.profile, self.settings.vocab_size, self.settings.engine)

    def _populate(self, names: Iterable[str]) -> None:
        pd_roles: list[PdRole] = []
        for name in names:
            pd_roles.append(next_pd_role(pd_roles, self.settings.scheduling))
            self.add_instance(name, Unit(name, 1, pd_roles[-1]))

    def _on_emptied(self, name: str) -> None:
        self.instances[name].kill()

    def _start_scheduler(self) -> None:
        name = f"s{(stamp := next(self._stamps))}"
        policy = type(make_policy(self.settings.policy, self.settings.scheduling))
        scheduler = PoolSchedulers(self.settings.scheduling, policy, stamp * 10**15)
        hello = Hello(VERSION, "", name, stamp=stamp)
        node = self.scheduler_class(self.network, hello, scheduler, self._act)
        self.schedulers[name] = node
        for peer in (*self.gateways, *self.instances):
            self.network.connect(node, self.node(peer))

    def _act(self, action: Action) -> None:
        match action:
            case Ended(request):
                self.endings[request] += 1
            case MigrationResult(request, why_not):
                self.migrations[request] = why_not
            case ReportEmptied(name):
                self._on_emptied(name)

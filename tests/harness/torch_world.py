"""The simulated cluster, with real torch engines in place of the simulated ones."""

import random
from itertools import count

from kvferry.engines.sim.profile import BUILT_IN
from kvferry.gateway.state.attempts import Request
from kvferry.instance.actions import STORE, Fetch, SaveToStore
from kvferry.instance.store_policy import StorePolicy
from kvferry.protocol.types import SamplingParams, Unit
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.world import ONLY_POOL, World, WorldSettings
from tests.harness.by_hand import load_torch_engine

_PROFILE = BUILT_IN["a10-7b"]


class _StoringInstance(VirtualInstance):
    """Its KV store is a dict that the instances share."""

    def use_store(self, store):
        self._store = store
        self.role.store_policy = StorePolicy(
            self.name, self.engine.capacity, self.role.meter, lambda event: None
        )

    def _act(self, action):
        match action:
            case SaveToStore(hashes):
                for name in hashes:
                    if pinned := self.role.pool.pin_prefix([name]):
                        self._store[name] = bytes(self.engine.memory.read(*pinned))
                        self.role.pool.unpin(pinned)
            case Fetch(source=source) if source == STORE:
                self._fetches[action.attempt] = action
                self.after(0, self._load, action)
            case _:
                super()._act(action)

    def _load_adapter(self, adapter):
        weights = self.engine.load_adapter(adapter)
        self.perform(self.role.adapter_loaded(adapter.digest, weights, self._clock.now))

    def _load(self, fetch):
        found = 0
        while found < len(fetch.hashes) and (data := self._store.get(fetch.hashes[found])):
            self.engine.memory.write(fetch.blocks[found], memoryview(bytearray(data)))
            found += 1
        self._end_fetch(fetch, found, False)


class TorchWorld(World):
    """Time is still virtual, so a story always takes the same course."""

    def __init__(self, folder, instances="ab", store=None, policy="ferry", **engine):
        self._folder, self._store, self._fields, self._ids = folder, store, engine, count()
        super().__init__(WorldSettings(_PROFILE, policy), instances)

    def add_instance(self, name, unit=None):
        engine = load_torch_engine(self._folder, **{"kv_blocks": 256} | self._fields)
        engine.profile, engine.compute, engine.copy = _PROFILE, engine.step, engine.swap
        engine.memory.kv.fill_(float("nan"))
        instance = _StoringInstance(
            self.network, name, unit or Unit(name), engine, self.instances, None, ONLY_POOL
        )
        if self._store is not None:
            instance.use_store(self._store)
        self.instances[name] = instance
        for peer in (*self.schedulers, *self.gateways):
            self.network.connect(self.node(peer), instance)

    def submit(self, prompt_tokens=70, output_tokens=30, *, prompt=None, adapter=None):
        number = next(self._ids)
        prompt = prompt or random.Random(number).choices(range(3, 200), k=prompt_tokens)
        sampling = SamplingParams(output_tokens, temperature=0)
        return self.open(Request(f"r{number}", prompt, sampling, adapter=adapter))

    def running(self, *args, **kwargs):
        state = self.submit(*args, **kwargs)
        self.run_until(lambda: len(state.output) >= 5)
        return state

    def move(self, state):
        """Returns the attempt that goes on with it."""
        self.migrate(state)
        self.run_until(lambda: state.request.id in self.migrations)
        assert self.migrations[state.request.id] is None
        return state.attempts[-1]

    def finish(self, *states):
        self.run_until(lambda: all(state.end for state in states))
        assert {state.end for state in states} == {"length"}
        self.run_until(lambda: not self.leftovers(), within_s=1)

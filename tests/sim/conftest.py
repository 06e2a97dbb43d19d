import random
from functools import cached_property
from itertools import count

import pytest
from msgspec.structs import replace

from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import BUILT_IN
from kvferry.gateway.state.attempts import Request
from kvferry.gateway.state.settings import RequestSettings
from kvferry.protocol.types import SamplingParams
from kvferry.scheduler.settings import SchedulerSettings, SizeSettings
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.store import VirtualStoreSettings
from kvferry.simulator.supervised import SupervisedWorld
from kvferry.simulator.world import VOCAB_SIZE, SimulatedModel, World, WorldSettings


def settings_of(
    policy="ferry",
    scheduling=None,
    requests=None,
    engine=None,
    size=None,
    store=None,
    schedulers=1,
    **profile,
):
    return WorldSettings(
        replace(BUILT_IN["a10-7b"], **profile),
        policy,
        SchedulerSettings(**scheduling or {}),
        RequestSettings(**requests or {}),
        engine=EngineSettings(**engine or {}),
        size=SizeSettings(**size or {}),
        store=VirtualStoreSettings(**store or {}),
        schedulers=schedulers,
    )


class Story:
    """The words that tests tell their stories in."""

    @cached_property
    def _ids(self):
        return count()

    @property
    def pool_scheduler(self):
        (only,) = self.scheduler.role.pools.values()
        return only

    def submit(self, prompt_tokens=500, output_tokens=60, *, prompt=None, gateway="g", **fields):
        number = next(self._ids)
        prompt = prompt or random.Random(number).choices(range(VOCAB_SIZE), k=prompt_tokens)
        sampling = SamplingParams(max_tokens=output_tokens, seed=number)
        return self.open(Request(f"r{number}", prompt, sampling, **fields), gateway)

    def running(self, *args, **kwargs):
        state = self.submit(*args, **kwargs)
        self.run_until(lambda: len(state.output) >= 3)
        return state

    def migration_answer(self, state, to=None):
        self.migrate(state, to)
        self.run_until(lambda: state.request.id in self.migrations)
        return self.migrations[state.request.id]

    def assert_all_finish_undisturbed(self, *states, settle_s=1):
        """`settle_s` is shorter than any lease, so a backstop can't hide a leak."""
        self.run_until(lambda: all(state.end for state in states))
        for state in states:
            assert state.end == "length"
            assert state.output == self.undisturbed(state.request)
        self.run_until(lambda: not self.leftovers(), within_s=settle_s)
        assert all(self.endings[state.request.id] == 1 for state in states)


class StoryWorld(Story, World):
    def __init__(self, instances="ab", gateways="g", kind=VirtualInstance, **settings):
        super().__init__(settings_of(**settings), instances, gateways, kind)


class SupervisedStory(Story, SupervisedWorld):
    def __init__(self, instances, startup_s=20, **settings):
        settings = settings_of(**settings)
        super().__init__(settings, [SimulatedModel.only(settings, instances)], lambda: startup_s)

    def unit_of(self, attempt):
        return self.instances[attempt.instance].hello.instance.unit


@pytest.fixture
def make_cluster():
    return SupervisedStory


@pytest.fixture
def make_world():
    return StoryWorld


@pytest.fixture
def world():
    return StoryWorld()

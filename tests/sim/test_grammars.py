"""What may happen to a request while its grammar compiles. Each test says when that is over."""

import pytest
from msgspec.structs import replace

from kvferry.gateway.state.attempts import Request
from kvferry.instance.actions import Compile
from kvferry.protocol.types import EVERY_ABILITY, SamplingParams
from kvferry.simulator.instance import VirtualInstance
from kvferry.simulator.world import World
from tests.sim.conftest import Story, settings_of


class Compiling(VirtualInstance):
    def __init__(self, network, name, unit, engine, *rest):
        engine.capacity = replace(engine.capacity, abilities=EVERY_ABILITY)
        super().__init__(network, name, unit, engine, *rest)
        self.asked = []

    def _act(self, action):
        if isinstance(action, Compile):
            self.asked.append(action)
        super()._act(action)

    def finish_compiling(self):
        for ask in self.asked:
            self.perform(self.role.compiled(ask.attempt, ask.grammar, self._clock.now))


class GuidedWorld(Story, World):
    def compiling(self, id="guided", prompt_tokens=100):
        request = Request(id, [len(id)] * prompt_tokens, SamplingParams(60, grammar=id))
        state = self.open(request)
        self.run_until(lambda: id in [ask.grammar for ask in self.instances["a"].asked])
        return state


@pytest.fixture
def world():
    return GuidedWorld(settings_of(), "ab", kind=Compiling)


def test_a_cancel_frees_the_room_at_once_and_the_guide_comes_to_nothing(world):
    request = world.compiling()
    assert world.instances["a"].role.pool.held
    world.cancel(request)
    world.run_for(0.2)
    assert world.leftovers() == []
    world.instances["a"].finish_compiling()
    world.run_for(0.2)
    assert (world.leftovers(), request.output) == ([], [])


def test_a_request_migrates_while_it_compiles_and_the_late_guide_does_not_revive_it(world):
    request, (a, b) = world.compiling(), world.instances.values()
    world.migrate(request, to="b")
    world.run_until(lambda: b.asked)
    a.finish_compiling()
    assert [sequence.phase for sequence in a.role.sequences.values()] == ["stopped"]
    b.finish_compiling()
    world.assert_all_finish_undisturbed(request)
    assert world.migrations == {"guided": None}
    assert [attempt.delivered for attempt in request.attempts] == [False, True]


@pytest.mark.parametrize("how", ["migration", "crash"])
def test_the_next_guide_starts_from_all_of_the_output(world, how):
    request, (a, b) = world.compiling(), world.instances.values()
    a.finish_compiling()
    world.run_until(lambda: len(request.output) >= 3)
    world.migrate(request, to="b") if how == "migration" else a.kill()
    world.run_until(lambda: b.asked)
    world.run_for(1)
    assert [ask.output for ask in b.asked] == [request.output]
    b.finish_compiling()
    world.assert_all_finish_undisturbed(request)


def test_a_request_that_is_preempted_in_place_keeps_its_guide():
    world = GuidedWorld(settings_of("round-robin", kv_blocks=16), "a", kind=Compiling)
    requests = [world.compiling(id) for id in ("one", "other")]
    world.instances["a"].finish_compiling()
    world.assert_all_finish_undisturbed(*requests)
    assert requests[1].preemptions
    assert len(world.instances["a"].asked) == 2

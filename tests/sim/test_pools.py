import math

import pytest

from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.types import Pool, Reason
from kvferry.scheduler.loads import cluster_loads

OLD, NEW, OTHER = Pool("chat", "old"), Pool("chat", "new"), Pool("other", "only")


@pytest.fixture
def make_pools(make_world):
    def make(pools, **settings):
        world = make_world("", **settings)
        for name, pool in pools.items():
            world.add_instance(name, pool=pool)
        world.run_for(0.1)
        return world

    return make


def leave(world, **grace_s):
    world.publish(Membership(leaving=dict.fromkeys(grace_s, Reason.DRAIN), grace_s=grace_s))


def places(state):
    return [attempt.instance for attempt in state.attempts]


@pytest.mark.parametrize("policy", ["ferry", "round-robin"])
def test_an_old_version_packs_onto_its_last_unit_which_finishes_its_queue(make_pools, policy):
    world = make_pools({"a": OLD, "b": OLD, "n": NEW}, policy=policy, max_num_seqs=2)
    running = [world.running(output_tokens=150, pool=OLD) for _ in "ab"]
    leave(world, a=30, b=math.inf)
    world.run_until(lambda: not world.instances["a"].is_alive, within_s=2)
    assert sorted(map(places, running)) == [["a", "b"], ["b"]]

    queued = world.submit(pool=OLD)
    world.run_until(lambda: queued.end)
    world.run_for(1)
    in_flight = world.submit(pool=OLD)
    world.assert_all_finish_undisturbed(*running, queued, in_flight)
    assert places(queued) == places(in_flight) == ["b"]
    world.run_until(lambda: not world.instances["b"].is_alive, within_s=3)


def test_the_last_unit_of_an_old_version_keeps_its_own_deadline(make_pools):
    world = make_pools({"a": OLD, "n": NEW})
    endless = world.running(output_tokens=5000, pool=OLD)
    leave(world, a=5)
    world.run_for(4.9)
    assert endless.current
    world.run_until(lambda: not world.instances["a"].is_alive, within_s=1)
    world.run_until(lambda: endless.end, within_s=31)
    assert places(endless) == ["a"]
    assert "has been replaced" in endless.end.message


def test_a_new_scheduler_stops_an_idle_last_unit(make_pools):
    world = make_pools({"a": OLD, "n": NEW})
    leave(world, a=math.inf)
    world.restart_scheduler()
    world.run_until(lambda: not world.instances["a"].is_alive, within_s=3)


def test_a_last_unit_that_comes_back_gets_a_moment_for_requests_too(make_pools):
    world = make_pools({"a": OLD, "n": NEW})
    world.instances["a"].kill()
    world.run_for(10)
    leave(world, b=math.inf)
    world.add_instance("b", pool=OLD)
    world.run_for(1)
    world.assert_all_finish_undisturbed(world.submit(pool=OLD))


def test_an_operator_is_told_that_a_request_stays_in_its_pool(make_pools):
    world = make_pools({"a": OLD, "n": NEW, "x": OTHER})
    state = world.running(pool=OLD)
    assert world.migration_answer(state, "n") == "n serves another version of its model"
    assert world.migration_answer(state, "x") == "x serves another model"
    assert world.migration_answer(state, "z") == "z isn't an instance that is ready"
    world.assert_all_finish_undisturbed(state)


def test_another_model_doesnt_keep_a_drained_instance_open(make_pools):
    world = make_pools({"a": OLD, "x": OTHER})
    leave(world, a=30)
    world.run_until(lambda: not world.instances["a"].is_alive, within_s=0.2)


def test_a_pool_without_instances_reports_its_queue_until_it_starts_or_fails(make_pools):
    world = make_pools({})
    starts, fails = world.submit(pool=OLD), world.submit(pool=OTHER)
    world.run_for(1)
    assert cluster_loads(world.scheduler.role, world.clock.now).of("chat").queued == 1
    world.publish(Membership(pools=(PoolStatus(OTHER, failure="Its weights are cut short."),)))
    world.add_instance("a", pool=OLD)
    world.assert_all_finish_undisturbed(starts)
    assert fails.end.message == "Its weights are cut short."


def test_a_scheduler_leads_for_all_pools_or_for_none(make_pools):
    world = make_pools({"a": OLD, "b": OLD, "x": OTHER}, schedulers=2)
    world.network.cut(world.node("x"), world.node("s0"), for_s=100)
    world.run_for(7)
    leave(world, x=30)
    world.run_for(1)
    assert world.instances["x"].is_alive, "only the scheduler that it follows would stop it"


def test_a_model_with_mixed_units_is_served_under_disaggregation(make_pools):
    world = make_pools({"a": OTHER, "b": OTHER}, scheduling={"disaggregate": "static"})
    states = [world.running(pool=OTHER) for _ in "ab"]
    world.drain("a")
    world.assert_all_finish_undisturbed(*states)
    assert [*cluster_loads(world.scheduler.role, world.clock.now).of("other").pd_roles] == ["mixed"]

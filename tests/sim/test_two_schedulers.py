"""Which scheduler is followed, and what each may do, through deaths and partitions."""

from itertools import product

import pytest

NOTICED_S = 7


@pytest.fixture
def world(make_world):
    return make_world("abc", "gh", schedulers=2)


def cut(world, some, others, for_s=30):
    for one, other in product(some, others):
        world.network.cut(world.node(one), world.node(other), for_s)
    world.run_for(NOTICED_S)


def leading(world):
    living = (node for node in world.schedulers.values() if node.is_alive)
    return [node.name for node in living if node.role.is_leading]


def test_the_standby_knows_every_instance_and_places_at_once_when_the_leader_dies(world):
    running = world.running()
    standby = world.schedulers["s1"].role
    assert (leading(world), standby.reach, standby.instances.keys()) == (["s0"], {}, {*"abc"})
    assert sum(view.requests for view in standby.instances.values()) == 1

    world.schedulers.pop("s0").kill()
    new = world.submit()
    world.run_until(lambda: new.attempts, within_s=0.01)
    assert leading(world) == ["s1"]
    world.assert_all_finish_undisturbed(running, new)


def test_a_scheduler_that_starts_again_doesnt_take_the_lead_back(world):
    world.restart_scheduler("s0")
    world.run_for(1)
    assert leading(world) == ["s1"]


def test_a_gateway_that_is_cut_off_from_the_leader_is_served_by_the_standby(world):
    cut(world, "h", ["s0"])
    requests = [world.submit(gateway=gateway) for gateway in "ghgh"]
    world.run_until(lambda: all(request.end for request in requests), within_s=10)
    assert (leading(world), [*world.schedulers["s1"].role.reach]) == (["s0"], ["h"])
    world.run_for(30)
    assert world.schedulers["s1"].role.reach == {}
    world.assert_all_finish_undisturbed(*requests)


def test_two_that_both_lead_never_give_out_the_same_blocks(make_world):
    world = make_world("abc", "gh", schedulers=2, kv_blocks=40)
    cut(world, "hbc", ["s0"])
    assert leading(world) == ["s0", "s1"]
    requests = [world.submit(400, 30, gateway=gateway) for gateway in "gh" * 6]
    world.run_for(30)
    world.assert_all_finish_undisturbed(*requests)
    assert leading(world) == ["s0"]


def test_a_scheduler_that_most_instances_dont_follow_stops_none(world):
    world.schedulers["s0"].freeze()
    world.drain("a")
    world.run_for(1)
    assert world.instances["a"].is_alive
    world.run_for(NOTICED_S)
    assert not world.instances["a"].is_alive


def test_a_leader_that_wakes_forgets_its_queue_and_learns_the_cluster_anew(make_world):
    world = make_world("a", schedulers=2, kv_blocks=40)
    requests = [world.submit(400, 200) for _ in range(3)]
    world.run_for(0.1)
    (old := world.schedulers["s0"]).freeze()
    assert old.role.queued == 2
    world.run_for(NOTICED_S)
    old.wake()
    world.assert_all_finish_undisturbed(*requests)
    assert [len(request.attempts) for request in requests] == [1, 1, 1]

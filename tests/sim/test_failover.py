"""Three units of two, of which the first loses a rank."""

from collections import Counter

import pytest

from kvferry.policy import Move
from kvferry.scheduler.policies.ferry.policy import Ferry

LOST, SURVIVOR = "i0-0", "i1-0"
PAIRS = {"unit_size": 2}


def load(world, count=24):
    requests = [world.submit(500, 400) for _ in range(count)]
    world.run_until(lambda: all(len(request.output) > 3 for request in requests))
    return requests, [request for request in requests if request.current.instance == SURVIVOR]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_survivors_requests_leave_together_with_their_kv_and_spread(make_cluster, fault):
    world = make_cluster(6, size=PAIRS)
    requests, stranded = load(world)
    getattr(world, fault)(LOST)
    world.run_until(
        lambda: not world.instances[SURVIVOR].is_alive, within_s=8 if fault == "freeze" else 0.5
    )
    world.assert_all_finish_undisturbed(*requests)
    moves = [request.attempts[1] for request in stranded]
    assert [(move.reason, move.computed_tokens) for move in moves] == [("failover", 1)] * 4
    assert Counter(world.unit_of(move).id for move in moves) == {"i2-1": 2, "i4-2": 2}
    assert {r.attempts[1].reason for r in requests if r.attempts[0].instance == LOST} == {"crash"}
    world.run_until(lambda: all(unit.is_ready for unit in world.units), within_s=21)


def test_a_unit_gets_no_work_once_a_rank_is_missed(make_cluster):
    world = make_cluster(4, size=PAIRS)
    world.freeze(LOST)
    world.run_for(5.1)
    requests = [world.submit() for _ in range(8)]
    world.assert_all_finish_undisturbed(*requests)
    assert {world.unit_of(a).id for request in requests for a in request.attempts} == {"i2-1"}


def test_swapped_and_waiting_requests_leave_too(make_cluster):
    engine = {"preemption_mode": "swap"}
    world = make_cluster(2, 0, size=PAIRS, policy="round-robin", engine=engine, kv_blocks=100)
    requests = [world.submit(500, 400) for _ in range(8)]
    here = world.instances[SURVIVOR].role.sequences.values()
    world.run_until(lambda: any(sequence.table.swapped for sequence in here))
    phases = {sequence.request: sequence.phase for sequence in here}
    assert set(phases.values()) == {"running", "preempted", "waiting"}
    world.scale(6, "")
    world.run_for(0.01)
    world.kill(LOST)
    world.run_until(lambda: all(request.end for request in requests))
    for request in (request for request in requests if request.request.id in phases):
        expected = 500 if phases[request.request.id] == "waiting" else 1
        assert request.attempts[1].reason == "failover"
        assert request.attempts[1].computed_tokens == expected
    world.assert_all_finish_undisturbed(*requests)


@pytest.mark.parametrize("after_s", [0.0001, 0.04, 0.088, 0.0895, 0.1, 0.15])
def test_a_destination_may_die_at_any_moment_of_it(make_cluster, after_s):
    world = make_cluster(6, size=PAIRS)
    requests, stranded = load(world)
    world.kill(LOST)
    world.run_until(lambda: stranded[0].migration)
    world.clock.after(after_s, world.kill, stranded[0].migration.place.instance)
    world.assert_all_finish_undisturbed(*requests)


def test_past_the_deadline_requests_are_recomputed_and_the_unit_restarts(make_cluster):
    world = make_cluster(6, size=PAIRS, scheduling={"failover_timeout_s": 2}, max_num_seqs=4)
    requests, stranded = load(world)
    world.kill(LOST)
    world.run_for(1.9)
    assert all(request.current.instance == SURVIVOR for request in stranded)
    world.run_until(lambda: not world.instances[SURVIVOR].is_alive, within_s=0.2)
    world.assert_all_finish_undisturbed(*requests)
    assert {(r.attempts[1].reason, r.attempts[1].fetched_bytes) for r in stranded} == {
        ("failover", 0)
    }


def test_routine_migration_waits_for_a_failover(make_cluster, monkeypatch):
    world = make_cluster(6, size=PAIRS, link_gb_per_s=0.3)
    requests, stranded = load(world)
    bystander = next(request for request in requests if request.current.instance == "i2-1")

    def move_the_bystander(policy, cluster, now):
        source, to = cluster.instances["i2-1"], cluster.instances["i4-2"]
        return [Move(r, source, to) for r in source.movable() if r.request == bystander.request.id]

    world.kill(LOST)
    monkeypatch.setattr(Ferry, "rebalance", move_the_bystander)
    world.run_until(lambda: bystander.migration, within_s=5)  # Four copies share one link.
    assert all(request.current.instance != SURVIVOR for request in stranded)


@pytest.mark.parametrize(("limit_s", "end"), [(30, "length"), (10, "queue_timeout")])
def test_with_no_healthy_unit_requests_wait_for_the_restart(make_cluster, limit_s, end):
    world = make_cluster(2, size=PAIRS, requests={"queue_timeout_s": limit_s})
    requests, _ = load(world, 4)
    world.kill(LOST)
    world.run_until(lambda: not world.instances[SURVIVOR].is_alive, within_s=0.1)
    world.run_until(lambda: all(request.end for request in requests))
    assert {getattr(request.end, "code", request.end) for request in requests} == {end}


def test_a_new_scheduler_goes_on_with_it(make_cluster):
    world = make_cluster(6, size=PAIRS, link_gb_per_s=0.3)
    requests, stranded = load(world)
    world.kill(LOST)
    world.restart_scheduler()
    world.assert_all_finish_undisturbed(*requests)
    assert {(r.attempts[1].reason, r.attempts[1].computed_tokens) for r in stranded} == {
        ("failover", 1)
    }

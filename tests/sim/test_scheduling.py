import random
from collections import Counter

import pytest
from msgspec.structs import replace

from kvferry.protocol.types import Capacity, InstanceInfo
from kvferry.scheduler.cache.turn_gaps import TurnGaps
from kvferry.scheduler.view import Cluster


def test_a_burst_spreads_although_no_report_has_come_in(make_world):
    world = make_world("abcd")
    requests = [world.submit() for _ in range(20)]
    world.assert_all_finish_undisturbed(*requests)
    assert set(Counter(request.attempts[0].instance for request in requests).values()) == {5}


def test_with_small_pools_the_cluster_migrates_by_itself_and_everything_finishes(make_world):
    world, rng = make_world("abc", kv_blocks=60), random.Random(1)
    requests = [world.submit(rng.randint(5, 300), rng.choice([10, 50, 400])) for _ in range(40)]
    world.assert_all_finish_undisturbed(*requests)
    assert any(attempt.reason == "balance" for r in requests for attempt in r.attempts)


def test_preemption_takes_the_youngest_and_changes_no_token(make_world):
    world = make_world("a", kv_blocks=40)
    oldest, youngest = world.running(50, 500), world.running(50, 500)
    world.assert_all_finish_undisturbed(oldest, youngest)
    assert oldest.preemptions == 0
    assert youngest.attempts[1].reason == "preempt"


def test_an_urgent_request_is_served_first(make_world):
    world = make_world("a", max_num_seqs=1)
    first, patient, urgent = world.running(), world.submit(), world.submit(priority=-1)
    world.run_until(lambda: urgent.end)
    assert not patient.output
    world.assert_all_finish_undisturbed(first, patient, urgent)


@pytest.mark.parametrize(("salt", "reused"), [(None, 496), ("another tenant", 0)])
def test_a_prefix_is_reused_up_to_its_last_block_within_one_salt(make_world, salt, reused):
    world = make_world("a")
    first = world.submit(512)
    world.assert_all_finish_undisturbed(first)
    second = world.submit(prompt=first.request.prompt, cache_salt=salt)
    world.assert_all_finish_undisturbed(second)
    assert second.attempts[0].reused_tokens == reused


def test_a_request_that_can_never_fit_is_refused_and_blocks_nobody(make_world):
    world = make_world(kv_blocks=50)
    giant, ordinary = world.submit(801), world.submit(100)
    world.assert_all_finish_undisturbed(ordinary)
    assert giant.end.code == "too_long"


def test_a_full_queue_refuses_newcomers_but_takes_back_a_request_that_has_started(make_world):
    world = make_world(max_num_seqs=1, scheduling={"max_queued": 1})
    running = [world.running(output_tokens=100), world.running(output_tokens=100)]
    queued, refused = world.submit(), world.submit()
    world.run_until(lambda: refused.end)
    assert refused.end.code == "queue_full"
    world.node("a").kill()
    world.run_until(lambda: running[0].end)
    assert not queued.output, "the request that came back kept its place"
    world.assert_all_finish_undisturbed(*running, queued)


@pytest.mark.parametrize("policy", ["ferry", "round-robin"])
def test_a_full_queue_sheds_its_least_urgent_request(make_world, policy):
    world = make_world("a", policy=policy, max_num_seqs=1, scheduling={"max_queued": 3})
    running = world.running(output_tokens=100)
    older = world.submit(priority=100)
    world.run_for(0.2)
    younger, middling = world.submit(priority=100), world.submit(priority=5)
    world.run_for(0.2)
    urgent = world.submit(priority=-100)
    world.run_for(0.2)
    equal = world.submit(priority=100)
    world.assert_all_finish_undisturbed(running, urgent, middling, older)
    assert (younger.end.code, equal.end.code) == ("queue_full", "queue_full")


def test_the_queues_limit_holds_across_a_restart_of_the_scheduler(make_world):
    world = make_world("a", max_num_seqs=1, scheduling={"max_queued": 2})
    running, accepted = world.running(output_tokens=300), world.submit()
    world.run_for(0.1)
    world.scheduler.kill()
    meanwhile = [world.submit() for _ in range(5)]
    world.restart_scheduler()
    world.assert_all_finish_undisturbed(running, accepted, meanwhile[0])
    assert [state.end.code for state in meanwhile[1:]] == ["queue_full"] * 4


def test_the_queue_time_limit_spares_a_request_that_has_started(make_world):
    world = make_world(max_num_seqs=1, requests={"queue_timeout_s": 1})
    running = [world.running(output_tokens=200), world.running(output_tokens=200)]
    queued = world.submit()
    world.node("a").kill()
    world.assert_all_finish_undisturbed(*running)
    assert queued.end.code == "queue_timeout"


def test_with_no_instance_a_request_waits_only_up_to_the_limit(make_world):
    world = make_world("a", requests={"queue_timeout_s": 5})
    request = world.running()
    world.node("a").kill()
    world.run_for(4.5)
    assert not request.end
    world.run_for(1)
    assert request.end.message.startswith("No instance was ready")


def test_a_new_scheduler_rebuilds_its_queue_while_streams_flow(make_world):
    world = make_world("a", max_num_seqs=1)
    running, queued = world.running(), world.submit()
    world.scheduler.kill()
    world.run_until(lambda: running.end)
    world.restart_scheduler()
    world.assert_all_finish_undisturbed(running, queued)
    assert len(running.attempts) == 1


def test_a_gateway_is_given_only_instances_that_it_can_reach(make_world):
    world = make_world(gateways="gh")
    world.network.cut(world.node("g"), world.node("a"), for_s=100)
    world.run_for(7)
    ours, theirs = [world.submit() for _ in range(3)], world.submit(gateway="h")
    world.assert_all_finish_undisturbed(*ours, theirs)
    assert {request.attempts[0].instance for request in ours} == {"b"}
    assert theirs.attempts[0].instance == "a"


@pytest.mark.parametrize("policy", ["ferry", "llumnix"])
def test_a_running_request_moves_for_balance_only_if_its_blocks_can(make_world, policy):
    def moves_for_balance(abilities):
        world = make_world(kv_blocks=60, policy=policy)
        states = [world.running(200, length) for length in (500, 20, 500, 20)]
        for view in world.scheduler.role.instances.values():
            view.capacity = replace(view.capacity, abilities=abilities)
        world.assert_all_finish_undisturbed(*states)
        return [
            a
            for state in states
            for a in state.attempts
            if a.reason == "balance" and a.reused_tokens
        ]

    assert moves_for_balance(frozenset({"kv"}))
    assert not moves_for_balance(frozenset())


def test_nothing_is_placed_on_an_engine_whose_limit_it_has_reached():
    view = Cluster("mixed", {}, TurnGaps()).add(
        "a", InstanceInfo(Capacity(100, 16, 0, 8, 0, max_length=512), "")
    )
    assert [view.fits(tokens) for tokens in (511, 512)] == [True, False]

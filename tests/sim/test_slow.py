"""An instance that is several times slower than its peers loses its requests until it recovers."""

from dataclasses import replace

import numpy as np
import pytest

from kvferry.engines.sim.profile import BUILT_IN
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import Reason
from kvferry.scheduler.policies.registry import BUILT_IN as POLICIES
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.replay import Scenario, replay
from kvferry.simulator.script import read_script
from kvferry.simulator.workloads.synthetic import generate
from kvferry.simulator.world import WorldSettings

PREFIX = list(range(100, 612))


def slow_ones(world):
    return world.pool_scheduler.ejector.slow_instances


def changes(world):
    return [(e.kind, e.reason.split(":")[0]) for e in world.events if e.kind in ("slow", "recover")]


def is_open(world, name):
    return world.scheduler.role.instances[name].is_open


def serve(world, for_s, until=lambda: False, prompt_tokens=40, output_tokens=60):
    """Two requests a second, until the condition holds or the time is over."""
    states, end = [], world.clock.now + for_s
    while world.clock.now < end and not until():
        states.append(world.submit(prompt_tokens, output_tokens))
        world.run_for(0.5)
    return states


def scenario(arrivals, instances, *events, policy="ferry", **scheduling):
    settings = WorldSettings(BUILT_IN["a10-7b"], policy, SchedulerSettings(**scheduling))
    script = read_script(events, InstanceCounts(1, instances, instances, instances))
    return Scenario(arrivals, instances, settings, script=script)


@pytest.mark.parametrize(("policy", "seed"), [("ferry", 1), ("ferry", 2), ("round-robin", 3)])
def test_p99_latency_is_that_of_three_healthy_instances_within_30_s(policy, seed):
    arrivals = generate("chat", 1.2, 130, seed)

    def p99_s(*args, **scheduling):
        """Of the requests that end over 30 s after the slowdown, whenever they came."""
        records = replay(scenario(arrivals, *args, policy=policy, **scheduling)).records
        assert not any(record.error for record in records)
        return np.percentile([r.latency_s for r in records if r.arrival_s + r.latency_s > 50], 99)

    limit_s = 1.5 * p99_s(3)
    assert p99_s(4, "slow:i0@20") < limit_s < p99_s(4, "slow:i0@20", slow_factor=0)


def test_a_healthy_cluster_does_just_what_it_does_without_the_check():
    crowded = scenario(generate("rag", 1.5, 60, seed=1), 3)
    without = replace(crowded.settings, scheduling=SchedulerSettings(slow_factor=0))
    assert replay(crowded).records == replay(replace(crowded, settings=without)).records


@pytest.mark.parametrize("policy", POLICIES)
def test_its_running_requests_migrate_and_it_gets_no_new_ones(make_cluster, policy):
    world = make_cluster(3, policy=policy)
    states = [world.running(40, 500) for _ in range(6)]
    name = states[0].current.instance
    world.slow(name)
    world.run_until(lambda: slow_ones(world), within_s=30)
    later = [world.submit(prompt=[*states[0].request.prompt, n], output_tokens=5) for n in range(6)]
    world.assert_all_finish_undisturbed(*states, *later)
    assert changes(world) == [("slow", name)]
    assert states[0].attempts[-1].reason is Reason.SLOW
    assert states[0].attempts[-1].computed_tokens == 1
    assert name not in {attempt.instance for state in later for attempt in state.attempts}


@pytest.mark.parametrize(("at_once", "tokens"), [(1, 20), (16, 200)])
def test_one_that_was_always_slow_is_found_while_its_peers_idle(make_cluster, at_once, tokens):
    world = make_cluster(3, policy="cache-aware", kv_blocks=4000)
    first = world.submit(prompt=PREFIX, output_tokens=1)
    world.run_until(lambda: first.end)
    world.slow(name := first.attempts[0].instance, 8)
    states = []
    for start in range(0, 16, at_once):
        prompts = [[*PREFIX, start + n] for n in range(at_once)]
        states += [world.submit(prompt=one, output_tokens=tokens) for one in prompts]
        world.run_until(lambda: not world.gateways["g"].role.live)
    assert changes(world)[0] == ("slow", name)
    assert sum(state.attempts[-1].instance == name for state in states) <= 4


@pytest.mark.parametrize(
    ("disaggregate", "instances", "name"),
    [("off", 3, "i0-0"), ("static", 6, "i0-0"), ("static", 6, "i1-1")],
    ids=["mixed", "prefill", "decode"],
)
def test_brief_trials_find_out_when_it_has_recovered(make_cluster, disaggregate, instances, name):
    world = make_cluster(instances, policy="round-robin", scheduling={"disaggregate": disaggregate})
    world.slow(name)
    states = serve(world, 60, until=lambda: slow_ones(world))
    assert slow_ones(world) == [name]
    later = serve(world, 40)
    trials = [state for state in later if any(a.instance == name for a in state.attempts)]
    assert len(trials) == 2
    assert all(state.last_token_at - state.arrival < 6 for state in trials)
    world.recover(name)
    states += later + serve(world, 60, until=lambda: not slow_ones(world))
    assert changes(world) == [("slow", name), ("recover", name)]
    assert is_open(world, name)
    world.assert_all_finish_undisturbed(*states)


def test_the_clusters_costs_are_those_of_the_healthy_instances(make_cluster):
    world = make_cluster(3, policy="round-robin")
    cluster = world.pool_scheduler.state.clusters["mixed"]
    serve(world, 5)
    healthy = pytest.approx(cluster.costs.decode_s(500), rel=0.2)
    world.slow("i0-0")
    serve(world, 20, until=lambda: slow_ones(world))
    assert cluster.costs.decode_s(500) == healthy
    world.recover("i0-0")
    serve(world, 25)
    assert not slow_ones(world)
    assert world.instances["i0-0"].role.meter.costs.decode_s(500) == healthy


def test_a_unit_is_closed_as_a_whole(make_cluster):
    world = make_cluster(6, policy="round-robin", size={"unit_size": 2})
    world.slow("i0-0")
    states = serve(world, 30, until=lambda: slow_ones(world))
    assert slow_ones(world) == ["i0-0", "i1-0"]
    world.assert_all_finish_undisturbed(*states)


@pytest.mark.parametrize(
    ("instances", "factors"),
    [(1, [10]), (2, [10]), (3, [10, 10, 10]), (3, [10, 10]), (4, [2]), (4, [2, 2, 2])],
    ids=["alone", "half", "all", "most", "one weaker GPU", "one stronger GPU"],
)
def test_these_are_left_in_use(make_cluster, instances, factors):
    world = make_cluster(instances, policy="round-robin")
    serve(world, 4, output_tokens=20)
    for name, factor in zip(world.instances, factors, strict=False):
        world.slow(name, factor)
    serve(world, 25, output_tokens=20)
    assert not changes(world)
    assert all(is_open(world, name) for name in world.instances)


def test_a_slowdown_of_all_isnt_blamed_on_the_only_one_at_work(make_cluster):
    world = make_cluster(3, policy="round-robin")
    serve(world, 3, output_tokens=20)
    world.run_for(2)
    for name in world.instances:
        world.slow(name)
    world.submit(40, 100)
    world.run_for(20)
    serve(world, 10, output_tokens=10)
    assert not changes(world)
    assert all(is_open(world, name) for name in world.instances)


def test_a_bigger_batch_isnt_slowness(make_cluster):
    world = make_cluster(3, policy="cache-aware", kv_blocks=4000, sequence_ms=15)
    others = [world.running(40, 800) for _ in range(2)]
    crowd = [world.running(prompt=[*PREFIX, n], output_tokens=200) for n in range(16)]
    assert len({state.current.instance for state in crowd}) == 1
    world.run_until(lambda: all(state.end for state in others))
    assert not changes(world)
    assert all(len(state.attempts) == 1 for state in crowd)


def test_pauses_arent_slowness(make_cluster):
    world = make_cluster(3, policy="round-robin")
    states = [world.running(40, 900) for _ in range(3)]
    for _ in range(3):
        world.slow("i0-0", 300)
        world.run_for(0.1)
        world.recover("i0-0")
        world.run_for(12)
    assert not changes(world)
    assert all(len(state.attempts) == 1 for state in states)


def test_it_is_let_back_in_when_too_few_others_are_left(make_cluster):
    world = make_cluster(3, policy="round-robin")
    world.slow("i0-0")
    serve(world, 20, until=lambda: slow_ones(world))
    world.kill("i1-1")
    world.run_until(lambda: is_open(world, "i0-0"), within_s=2)
    assert changes(world) == [("slow", "i0-0"), ("recover", "i0-0")]


def test_it_takes_what_the_others_have_no_room_for(make_cluster):
    world = make_cluster(3, max_num_seqs=1)
    states = [world.running(40, 1200) for _ in range(3)]
    world.slow(name := states[0].current.instance)
    world.run_until(lambda: slow_ones(world), within_s=15)
    world.run_for(1)
    assert states[0].current.instance == name
    world.cancel(states[0])
    waiting = world.submit(40, 5)
    world.run_until(lambda: waiting.end, within_s=15)
    assert (waiting.attempts[0].instance, waiting.queued_s > 10) == (name, True)


def test_a_factor_that_noise_would_reach_is_refused():
    with pytest.raises(UsageError, match=r"--slow-factor 1\.5 would take noise"):
        SchedulerSettings(slow_factor=1.5)

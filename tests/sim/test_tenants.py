import random
from collections import Counter
from itertools import cycle
from unittest.mock import Mock

import numpy as np
import pytest

from kvferry.gateway.generation import Generation
from kvferry.gateway.generation_request import EmbeddingRequest
from kvferry.gateway.state.attempts import Request
from kvferry.observe.records import Arrival
from kvferry.protocol.errors import Failure
from kvferry.protocol.types import Pool, SamplingParams, Tenant
from kvferry.scheduler.loads import cluster_loads
from kvferry.simulator.multi_step import MultiStepInstance
from kvferry.simulator.workloads.mix import Mix, MixSettings

LIGHT, FLOOD = Tenant("light"), Tenant("flood")
POLICIES = ["ferry", "round-robin"]


def send(world, tenant, rate, shape, for_s):
    """Poisson arrivals, through the two gateways in turn."""
    rng, gateways, states = random.Random(tenant.name), cycle("gh"), []
    end = world.clock.now + for_s

    def arrive():
        length, output = (round(tokens * rng.uniform(0.5, 1.5)) for tokens in shape)
        prompt = [rng.getrandbits(30)] * length
        states.append(world.submit(0, output, prompt=prompt, gateway=next(gateways), tenant=tenant))
        if world.clock.now < end:
            world.clock.after(rng.expovariate(rate), arrive)

    arrive()
    return states


def p99_first_token_s(world, states):
    world.run_until(lambda: all(state.end for state in states), within_s=60)
    assert {state.end for state in states} == {"length"}
    return np.percentile([state.first_token_at - state.arrival for state in states], 99)


def tokens_of(states):
    return sum(state.length for state in states if state.output)


def statuses(world):
    loads = cluster_loads(world.scheduler.role, world.clock.now)
    return {status["name"]: status for status in loads.tenants}


FLOODS = {
    "short requests": (30, (200, 100), {"kv_blocks": 100}),
    "long prompts": (25, (3000, 4), {"kv_blocks": 850}),
    "all memory": (3, (300, 3000), {}),
    "all memory, with swap": (3, (300, 3000), {"engine": {"preemption_mode": "swap"}}),
    "all batch slots": (3, (30, 1500), {"max_num_seqs": 4}),
    "disaggregated": (3, (300, 3000), {"scheduling": {"disaggregate": "static"}}),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_barely_delays_a_light_tenant(make_world, policy, flood):
    rate, shape, settings = FLOODS[flood]
    settings = {"kv_blocks": 300, "scheduling": {"max_queued": 30}} | settings

    def light_p99_s(is_flooded):
        world = make_world("ab", "gh", kind=MultiStepInstance, policy=policy, **settings)
        flooding = send(world, FLOOD, rate, shape, 28) if is_flooded else []
        world.run_for(8)
        light = send(world, LIGHT, 1, (200, 30), 20)
        world.run_for(20)
        assert sum(state.end == "length" for state in flooding) <= len(flooding) / 10
        return p99_first_token_s(world, light)

    assert light_p99_s(is_flooded=True) <= 1 + 2 * light_p99_s(is_flooded=False)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("heavy_shape", "other_shape", "slots"),
    [((300, 30), (20, 40), 4), ((20, 40), (150, 30), 4), ((1500, 5), (400, 5), 64)],
)
def test_saturating_tenants_get_tokens_by_weight(
    make_world, policy, heavy_shape, other_shape, slots
):
    settings = {"max_num_seqs": slots, "scheduling": {"max_queued": 30}}
    world = make_world("ab", "gh", kind=MultiStepInstance, policy=policy, **settings)
    other = send(world, Tenant("other", 1), 8, other_shape, 40)
    world.run_for(5)
    heavy = send(world, Tenant("heavy", 3), 8, heavy_shape, 35)
    world.run_for(5)
    before = tokens_of(heavy), tokens_of(other)
    world.run_for(30)
    gains = tokens_of(heavy) - before[0], tokens_of(other) - before[1]
    assert gains[0] / gains[1] == pytest.approx(3, rel=0.1)


def test_a_tenant_that_is_alone_gets_everything_and_owes_nothing_for_it(make_world):
    world = make_world("a", max_num_seqs=4)
    first = [world.submit(50, 30, tenant=FLOOD) for _ in range(40)]
    world.run_for(5)
    assert statuses(world)["flood"]["running"] == 4
    before, later = tokens_of(first), [world.submit(50, 30, tenant=LIGHT) for _ in range(40)]
    world.run_for(8)
    assert tokens_of(later) == pytest.approx(tokens_of(first) - before, rel=0.3)


def test_a_preempted_stream_only_pauses(make_world):
    world = make_world("a", max_num_seqs=2)
    flooding = [world.submit(50, 150, tenant=FLOOD) for _ in range(4)]
    world.run_for(1)
    light = [world.running(50, 10, tenant=LIGHT) for _ in range(3)]
    assert not any(state.end for state in flooding)
    world.assert_all_finish_undisturbed(*flooding, *light)
    assert 1 <= sum(state.preemptions for state in flooding) <= 3


def test_priority_comes_before_shares(make_world):
    world = make_world("a", max_num_seqs=1)
    urgent = [world.submit(50, 40, tenant=FLOOD, priority=-1) for _ in range(3)]
    light = world.submit(50, 5, tenant=LIGHT)
    world.assert_all_finish_undisturbed(*urgent, light)
    assert light.first_token_at > max(state.last_token_at for state in urgent)


def test_max_concurrent_counts_across_gateways_pools_and_a_restart(make_world):
    world, tenant, other = make_world("a", "gh"), Tenant("t", max_concurrent=2), Pool("other")
    world.add_instance("x", pool=other)
    first = world.running(50, 400, tenant=tenant)
    second = world.running(50, 400, tenant=tenant, gateway="h", pool=other)

    def is_refused():
        state = world.submit(10, 1, tenant=tenant)
        world.run_until(lambda: state.end)
        return isinstance(state.end, Failure) and state.end.code == "rate_limited"

    assert is_refused()
    world.restart_scheduler()
    world.run_for(0.1)
    assert is_refused()
    assert statuses(world)["t"]["running"] == 2

    world.node("a").kill()
    world.add_instance("b")
    choice = Request(f"{first.request.id}.1", [1], SamplingParams(max_tokens=2), tenant=tenant)
    later_choice = world.open(choice, is_accepted=True)
    world.run_until(
        lambda: later_choice.end and first.attempts[-1].delivered and first.attempts[1:]
    )
    assert later_choice.end == "length"

    world.node("h").kill()
    assert not second.end
    world.run_for(0.1)
    assert [is_refused(), is_refused()] == [False, False]
    world.assert_all_finish_undisturbed(first)


def test_all_choices_of_a_refused_completion_are_refused(world):
    tenant = Tenant("t", max_concurrent=1)
    running, first = world.running(tenant=tenant), world.submit(tenant=tenant)
    choice = Request(f"{first.request.id}.1", [1], SamplingParams(max_tokens=2), tenant=tenant)
    second = world.open(choice, is_accepted=True)
    world.assert_all_finish_undisturbed(running)
    assert (first.end.code, second.end.code, second.attempts) == ("rate_limited",) * 2 + ([],)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_completion_keeps_its_place_between_its_choices(world, restarts):
    tenant, gateway = Tenant("t", max_concurrent=1), world.node("g")
    first = world.submit(10, 1, tenant=tenant)
    gateway.perform(gateway.role.keep_place(first, is_kept=True))
    world.run_until(lambda: first.end)
    if restarts:
        world.restart_scheduler()
    world.run_for(1)
    other = world.submit(10, 1, tenant=tenant)
    world.run_until(lambda: other.end)
    assert other.end.code == "rate_limited"
    assert statuses(world)["t"]["tokens_last_minute"] == 11

    gateway.perform(gateway.role.keep_place(first, is_kept=False))
    world.assert_all_finish_undisturbed(first, world.submit(10, 1, tenant=tenant))


@pytest.mark.parametrize("fault", ["none", "restart", "new leader", "reconnect"])
def test_tokens_per_minute_is_refused_for_just_as_long_as_it_says(make_world, fault):
    world, tenant = make_world("a", "gh", schedulers=2), Tenant("t", tokens_per_minute=1200)
    burst = [world.submit(700, 50, tenant=tenant, gateway=gateway) for gateway in "ghg"]
    world.run_until(lambda: all(state.end for state in burst))
    assert Counter(getattr(state.end, "code", "ok") for state in burst) == {
        "ok": 2,
        "rate_limited": 1,
    }
    if fault == "restart":
        world.restart_scheduler("s1")
    if fault in ("restart", "new leader"):
        world.restart_scheduler("s0")
    if fault == "reconnect":
        world.node("g").hang_up(*world.node("g").links["s0"])
    world.run_for(1)
    assert statuses(world)["t"]["tokens_last_minute"] == 1500

    def ask():
        state = world.submit(10, 1, tenant=tenant)
        world.run_until(lambda: state.end)
        return state.end

    wait_s = ask().retry_after_s
    assert 10 < wait_s < 15
    world.run_for(wait_s - 0.1)
    assert ask().code == "rate_limited"
    world.run_for(0.1)
    assert ask() == "length"
    world.run_for(130)
    assert not statuses(world)
    assert not world.pool_scheduler.placement.shares.by_tenant


def embedding_call(world, id, tenant):
    """A generation of 130 inputs, of which 64 are open at once."""
    node = world.node("g")
    gateway = Mock(
        open=lambda request, *rest: world.open(request, is_accepted=rest[-1]),
        close=lambda *args: node.perform(node.role.close(*args)),
        keep_place=lambda *args: node.perform(node.role.keep_place(*args)),
    )
    ids, sampling = [id, *(f"{id}.{n}" for n in range(1, 130))], SamplingParams(max_tokens=1)
    requests = [Request(one, [1], sampling, tenant=tenant) for one in ids]

    def processor(_, state):
        return Mock(state=state, read=lambda _: False, check=None, finish=None, failure=None)

    generation = Generation(gateway, requests, EmbeddingRequest(prompt=""), processor, Mock(), 0)
    generation.start(lambda: None)
    world.run_until(lambda: not node.role.live)
    return generation


@pytest.mark.parametrize("is_read", [True, False])
def test_a_call_holds_one_place_until_its_last_input_or_its_client_is_gone(world, is_read):
    tenant = Tenant("t", max_concurrent=1)
    call, refused = embedding_call(world, "a", tenant), embedding_call(world, "b", tenant)
    refused.read()
    assert (refused.failure.code, len(refused.processors)) == ("rate_limited", 64)
    refused.end(refused.failure)
    while is_read and not call.is_over:
        call.read()
        world.run_until(lambda: not world.node("g").role.live)
    if not is_read:
        call.end(Failure("cancelled", ""))
    world.assert_all_finish_undisturbed(world.submit(10, 1, tenant=tenant))


def test_a_simulated_tenant_asks_for_what_it_may_use_even_outside_the_mix(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("tenants: [{name: t, key: k, models: [sql]}]")
    mix = Mix.of(MixSettings(tenants=str(file)), ["base"], ["sql"], [], seed=0)
    assert mix.label(Arrival(0.0, 10, 1), 0).model == "sql"

"""Schedulers, gateways and instances that are started by hand, and lost one by one."""

import random
import signal

import httpx
import pytest

from tests.harness.load import ENDLESS, assert_undisturbed, start_load
from tests.harness.roles import Roles
from tests.harness.server import environment_with, wait_for
from tests.models import SMOL, assert_equal_but_for_a_near_tie, generate, save_tiny

SHORT = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}


def kinds_of_events(gateway, subject):
    return [
        event["kind"] for event in gateway.get("events")["events"] if event["instance"] == subject
    ]


def id_of(gateway, instance):
    return next(id for id, one in gateway.instances().items() if one["pid"] == instance.pid)


class TestSevenProcesses:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, sim_flags):
        with Roles(tmp_path_factory.mktemp("roles")) as roles:
            roles.gateway("--shutdown-delay-s", 2)
            roles.instance(*sim_flags, "--served-model-name", "ferry", host="127.0.0.2")
            roles.scheduler(1, "--max-instances", 5, "--min-instances", 4)
            roles.instance(*sim_flags, "--served-model-name", "ferry")
            roles.gateway("--shutdown-delay-s", 2)
            roles.scheduler(0, "--max-instances", 5, "--min-instances", 4)
            roles.instance(*sim_flags, "--served-model-name", "ferry")
            yield roles

    @pytest.fixture
    def roles(self, cluster):
        for role in cluster.all:
            if role.process.poll() is not None:
                role.start()
        cluster.wait_until_whole()
        return cluster

    def test_a_gateway_learns_the_model_from_an_instance(self, roles, tokenizer):
        for gateway in roles.of("gateway"):
            assert [card.id for card in gateway.openai.models.list()] == ["ferry"]
            chat = {"messages": [{"role": "user", "content": "Ahoy, Zürich"}]}
            rendered = tokenizer.render_chat(chat["messages"], add_generation_prompt=True)
            tokens = gateway.http.post("/tokenize", json=chat).json()["tokens"]
            assert tokens == tokenizer.encode(rendered, special_tokens=False)

    def test_sums_over_all_processes_count_everything_once(self, roles):
        def sums():
            each = [role.metrics() for role in roles.all]
            names = "requests_total", "step_tokens_total", "instances ready", "scheduler_leading"
            return [sum(one[name] for one in each) for name in (*names, "desired_instances")]

        wait_for(lambda: sums()[2:] == [3, 1, 4])
        requests, tokens, *_ = sums()
        for number, gateway in enumerate(roles.of("gateway")):
            gateway.complete(prompt=[number] * 10, max_tokens=5, ignore_eos=True)
        wait_for(lambda: sums() == [requests + 2, tokens + 2 * 14, 3, 1, 4], within_s=20)

    def test_one_gateway_answers_for_the_requests_of_another(self, roles):
        one, other = roles.of("gateway")
        stream = one.stream(**ENDLESS).until(3)
        moved = other.post(f"requests/{stream.id}/migrate").json()
        assert [attempt["reason"] for attempt in moved["attempts"]] == ["dispatch", "manual"]
        assert other.post(f"requests/{stream.id}/cancel").is_success
        assert stream.finished().error["code"] == "cancelled"
        wait_for(lambda: other.get("activity") == one.get("activity"))
        refused = other.post("scale", instances=4)
        assert (refused.status_code, "kvferry instance" in refused.text) == (409, True)

    @pytest.mark.parametrize("field", [{"background": True}, {"previous_response_id": "resp_1"}])
    def test_without_a_shared_store_what_needs_one_is_refused(self, roles, field):
        post, body = roles.of("gateway")[0].http.post, {"input": "Hi", "max_output_tokens": 16}
        refused = post("/v1/responses", json=body | field)
        assert (refused.status_code, "--response-store" in refused.text) == (400, True)
        assert post("/v1/responses", json=body).is_success

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
    @pytest.mark.parametrize("lost", ["leader", "standby", "instance", "gateway"])
    def test_no_request_fails_when_any_one_process_is_lost(self, roles, lost, number):
        (gateway, other), leader = roles.of("gateway"), roles.leader()
        streams, theirs = start_load(gateway, 6, 100), other.stream(**ENDLESS).until(1)
        victim = {
            "leader": leader,
            "standby": next(one for one in roles.of("scheduler") if one is not leader),
            "instance": roles.instance_of(gateway, streams[0]),
            "gateway": other,
        }[lost]
        victim.send(number)
        assert_undisturbed(gateway, streams + start_load(gateway, 3, 20))
        # It is missed, and what it held is freed, before it wakes.
        wait_for(lambda: len(gateway.gateways()) == 2 - (lost == "gateway"))
        if number == signal.SIGSTOP:
            victim.send(signal.SIGCONT)
        else:
            victim.process.wait()
        theirs.leave()
        assert not theirs.error
        gateway.wait_until_idle(len(roles.of("instance")))

    def test_sigterm_moves_an_instances_requests_with_their_kv(self, roles):
        gateway = roles.of("gateway")[0]
        streams = start_load(gateway, 6, 150)
        id = id_of(gateway, instance := roles.instance_of(gateway, streams[0]))
        instance.send(signal.SIGTERM)
        assert instance.process.wait() == 0
        assert_undisturbed(gateway, streams)
        moved = streams[0].summary["attempts"][1]
        assert (moved["reason"], moved["computed_tokens"]) == ("drain", 1)
        assert kinds_of_events(gateway, id)[-2:] == ["drain", "stop"]

    def test_a_gateway_turns_unready_first_and_finishes_its_streams(self, roles):
        leaving, other = roles.of("gateway")
        streams = start_load(leaving, 2, 350)
        leaving.send(signal.SIGTERM)
        wait_for(lambda: not leaving.is_ready)
        late = leaving.stream(**SHORT)
        assert late.finished().finish == "length"
        assert leaving.process.wait() == 0
        assert_undisturbed(other, streams)

    def test_streams_and_cordons_outlive_every_scheduler(self, roles):
        gateway, cordoned = roles.of("gateway")[0], roles.all[1]
        assert len(gateway.post("nodes/127.0.0.2/cordon").json()["drained"]) == 1
        streams = start_load(gateway, 4, 100)
        for scheduler in (schedulers := roles.of("scheduler")):
            scheduler.kill()
        assert {stream.finished().finish for stream in streams} == {"length"}
        waiting = gateway.stream(**SHORT)
        schedulers[0].start()
        assert waiting.finished().finish == "length"
        wait_for(
            lambda: gateway.get("instances")["cordons"] == [{"node": "127.0.0.2", "device": None}]
        )
        wait_for(lambda: "127.0.0.2 is cordoned." in cordoned.log)
        assert not cordoned.is_ready
        assert gateway.post("nodes/127.0.0.2/uncordon").json() == {"cordons": []}
        roles.wait_until_whole()

    def test_a_restart_replaces_every_instance_in_place(self, roles):
        gateway = roles.of("gateway")[0]
        before, stream = gateway.instances(), gateway.stream(**ENDLESS).until(1)
        assert set(gateway.post("restart").json()["replaced"]) == before.keys()
        after = gateway.instances()
        assert after.keys().isdisjoint(before)
        assert {one["pid"] for one in after.values()} == {one["pid"] for one in before.values()}
        stream.until(len(stream.tokens) + 3).leave()


def test_a_lone_instance_finishes_in_place_and_a_gateway_follows_another_model(tmp_path, sim_flags):
    with Roles(tmp_path, schedulers=1) as roles:
        roles.scheduler(0)
        gateway, old = roles.gateway(), roles.instance(*sim_flags, "--shutdown-timeout-s", 600)
        roles.wait_until_whole()

        stream = gateway.stream(prompt="a", max_tokens=200, ignore_eos=True).until(1)
        old.send(signal.SIGTERM)
        wait_for(lambda: not gateway.is_ready)
        assert (stream.finished().finish, old.process.wait()) == ("length", 0)

        roles.instance(*sim_flags, "--block-size", 8, "--served-model-name", "new")
        wait_for(lambda: gateway.is_ready)
        assert gateway.complete(**SHORT)["model"] == "new"


def test_an_instance_that_waits_holds_its_cordon_for_the_next_scheduler(tmp_path, sim_flags):
    with Roles(tmp_path, schedulers=1) as roles:
        scheduler, gateway = roles.scheduler(0), roles.gateway()
        instance = roles.instance(*sim_flags)
        roles.wait_until_whole()
        assert gateway.post("nodes/127.0.0.1/cordon").is_success
        wait_for(lambda: "127.0.0.1 is cordoned." in instance.log)
        scheduler.kill()
        scheduler.start()
        wait_for(lambda: gateway.http.get("/admin/instances").json().get("cordons"))
        assert (gateway.get("instances")["instances"], instance.is_ready) == ([], False)


def test_a_role_with_another_secret_is_told_so(tmp_path):
    with Roles(tmp_path, schedulers=1) as roles:
        scheduler = roles.scheduler(0)
        wait_for(lambda: scheduler.is_ready)
        roles.secret.write_text("another secret, and long enough")
        gateway = roles.gateway()
        wait_for(lambda: "--cluster-secret-file" in gateway.log)
        assert httpx.get(f"{gateway.url}/health", trust_env=False).is_success
        assert not gateway.is_ready


def test_real_ranks_form_units_hand_off_and_form_again_after_a_death(tmp_path):
    network = save_tiny(tmp_path / "model", "granitemoe", max_position_embeddings=1024)
    flags = "--tokenizer", SMOL, "--device", "cpu", "--kv-blocks", 128, "--migration-backend", "tcp"
    flags += "--unit-size", 2, "--enable-expert-parallel"
    prompt = random.Random(0).choices(range(3, 200), k=100)
    expected = generate(network, prompt, 200, eos_token_id=None)
    with Roles(
        tmp_path, schedulers=1, env=environment_with(tmp_path, OMP_NUM_THREADS="1")
    ) as roles:
        roles.scheduler(0, "--disaggregate", "static")
        gateway = roles.gateway()
        for _ in range(4):
            roles.instance(*flags, model=tmp_path / "model")
        roles.wait_until_whole()
        ranks = gateway.instances()
        units = sorted((one["role"], one["unit"]) for one in ranks.values())
        assert [role for role, _ in dict.fromkeys(units)] == ["decode", "prefill"]

        stream = gateway.stream(prompt=prompt, max_tokens=200, ignore_eos=True).until(3)
        _, handoff = stream.summary["attempts"]
        assert (handoff["reason"], handoff["backend"]) == ("handoff", "tcp")
        neighbours = (r for id, r in ranks.items() if id != handoff["instance"])
        lost = roles.with_pid(next(r["pid"] for r in neighbours if r["role"] == "decode"))
        lost.kill()
        assert_equal_but_for_a_near_tie(stream.finished().tokens, expected, prompt, network)
        moved = stream.summary["attempts"][2]
        assert (moved["reason"], moved["computed_tokens"] <= 32) == ("failover", True)

        lost.start()
        roles.wait_until_whole()
        assert [one["role"] for one in gateway.instances().values()].count("decode") == 2

"""Real processes that are migrated from, drained, killed and frozen."""

import json
import os
import random
import signal
import socket
import sys
from contextlib import suppress

import psutil
import pytest

from tests.harness.load import ENDLESS, assert_undisturbed, start_load
from tests.harness.server import Server, is_gone, kvferry, wait_for
from tests.models import SMOL, save_tiny


@pytest.fixture(scope="module")
def shared_server(sim_flags):
    with Server(*sim_flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()


def test_after_a_kill_every_stream_finishes_and_the_instance_comes_back(server):
    streams = start_load(server)
    server.signal(victim := streams[0].summary["instance"], signal.SIGKILL)
    assert_undisturbed(server, streams)
    assert [a["reason"] for a in streams[0].summary["attempts"]] == ["dispatch", "crash"]
    server.wait_until_idle()
    assert victim not in server.instances()
    (death,) = [e for e in server.get("events")["events"] if e["instance"] == victim][-1:]
    assert (death["kind"], death["exit_code"], bool(death["last_lines"])) == ("death", -9, True)


def test_streams_outlive_the_death_of_every_instance_at_once(server):
    streams = start_load(server)
    for instance in server.instances().values():
        os.kill(instance["pid"], signal.SIGKILL)
    assert_undisturbed(server, streams)


@pytest.mark.parametrize("wakes", [True, False], ids=["and then woken", "for good"])
def test_a_frozen_instance_is_declared_dead(server, wakes):
    streams = start_load(server)
    pid = server.signal(victim := streams[0].summary["instance"], signal.SIGSTOP)
    wait_for(lambda: streams[0].summary["instance"] not in (victim, None))
    if wakes:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    else:
        wait_for(lambda: is_gone(pid))
    assert_undisturbed(server, streams)


@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_drained_instance_hands_over_its_blocks_and_is_replaced(server, how):
    streams = start_load(server, max_tokens=400)
    victim = streams[0].summary["instance"]
    if how == "command":
        assert kvferry("drain", victim, "--restart", "--url", server.url).returncode == 0
        assert victim not in server.instances()
    else:
        server.signal(victim, signal.SIGTERM)
    assert_undisturbed(server, streams)
    moved = streams[0].summary["attempts"][1]
    assert (moved["reason"], moved["computed_tokens"]) == ("drain", 1)


def test_the_commands_show_migrate_and_cancel_a_request(server):
    def run(*args):
        return kvferry(*args, "--url", server.url)

    stream = server.stream(**ENDLESS | {"prompt": "a secret"}).until(1)
    (here,), (there,) = (
        {stream.summary["instance"]},
        server.instances().keys() - {stream.summary["instance"]},
    )
    status = run("status").stdout
    assert all(id in status for id in (here, there, stream.id))
    assert "secret" not in json.dumps(server.get("requests"))
    assert here in run("events").stdout

    refused = run("migrate", stream.id, "--to", here)
    assert (refused.returncode, "already runs" in refused.stderr) == (2, True)
    moved = json.loads(run("migrate", stream.id, "--to", there, "--json").stdout)
    assert (moved["instance"], moved["state"]) == (there, "running")
    assert moved["attempts"][1]["pause_ms"] > 0

    assert run("cancel", stream.id).returncode == 0
    assert stream.finished().error["code"] == "cancelled"
    assert server.post(f"requests/{stream.id}/migrate").status_code == 409


def test_the_admin_routes_refuse_what_they_dont_know(server):
    for path in ("requests/x/migrate", "requests/x/cancel", "instances/x/drain"):
        assert server.post(path).status_code == 404
    misspelt = server.post(f"instances/{next(iter(server.instances()))}/drain", restrat=True)
    assert (misspelt.status_code, "restrat" in misspelt.text) == (400, True)
    assert server.http.get("/admin/events", headers={"Origin": "http://other"}).status_code == 403


def test_nothing_stays_held_after_a_mix_of_finishes_migrations_cancels_and_kills(server):
    rng, streams = random.Random(0), start_load(server, count=16, max_tokens=300)
    kept = streams[::2]
    for turn, doomed in enumerate(streams[1::2]):
        server.in_background(server.post, f"requests/{doomed.id}/migrate")
        server.post(f"requests/{rng.choice(kept).id}/migrate")
        doomed.leave() if turn % 2 else server.post(f"requests/{doomed.id}/cancel")
        if turn == 4:
            server.signal(rng.choice(list(server.instances())), signal.SIGKILL)
    assert_undisturbed(server, kept)


def test_the_cluster_migrates_by_itself_when_a_pool_runs_short(sim_flags):
    with Server(*sim_flags, "--kv-blocks", 40) as server:
        # The big request leaves the others only one instance, and then vacates its own.
        big = server.stream(prompt=[1] * 500, max_tokens=100, ignore_eos=True).until(1)
        growing = [server.stream(prompt=[n], max_tokens=400, ignore_eos=True) for n in (2, 3)]
        assert_undisturbed(server, [big, *growing])
        assert "balance" in {a["reason"] for s in growing for a in s.summary["attempts"]}
        server.wait_until_idle()

        removed, kept = server.instances()
        assert server.post(f"instances/{removed}/drain").status_code == 200
        assert [i["id"] for i in server.get("instances")["instances"]] == [kept]
        server.stream(**ENDLESS | {"max_tokens": 600}).until(1)
        server.signal(kept, signal.SIGTERM)
        wait_for(lambda: server.instances("draining"))
        assert server.http.get("/ready").status_code == 503


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_restart_that_cant_even_fork_is_tried_again(server):
    process = psutil.Process(server.process.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard
    stream = server.stream(**ENDLESS).until(1)
    victim = server.instances()[stream.summary["instance"]]["pid"]
    process.rlimit(psutil.RLIMIT_NOFILE, (3, hard))
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: "will try again" in server.log)
    process.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
    stream.until(len(stream.tokens) + 10).leave()


def test_a_long_step_is_no_death_but_an_endless_one_is(tmp_path):
    (profile := tmp_path / "profile.yaml").write_text("prefill_token_ms: 100")
    flags = "--heartbeat-timeout-s", 2, "--step-timeout-s", 4, "--instances", 1
    with Server("--engine", "sim", "--profile", profile, *flags) as server:
        reply = server.complete(prompt=[1] * 30)
        assert len(server.get(f"requests/{reply['id']}")["attempts"]) == 1
        poison = server.http.post("/v1/completions", json={"prompt": [1] * 2000})
        assert (poison.status_code, poison.json()["error"]["code"]) == (422, "crashes_instances")
        assert server.tokens(prompt=[1], max_tokens=1)
        assert "--step-timeout-s" in kvferry("events", "--url", server.url).stdout


def test_sigterm_lets_streams_finish_up_to_a_limit_and_exits_cleanly(sim_flags):
    with Server(*sim_flags, "--shutdown-timeout-s", 5) as server:
        pids = [instance["pid"] for instance in server.instances().values()]
        endless = server.stream(**ENDLESS).until(1)
        short = server.stream(**ENDLESS | {"max_tokens": 60}).until(1)
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.post("/v1/completions", json=ENDLESS).status_code == 503
        assert len(short.finished().tokens) == 60
        assert endless.finished().error["code"] == "shutting_down"
        assert server.process.wait() == 0
        assert all(map(is_gone, pids))
        assert "Traceback" not in server.log


def test_a_killed_parent_leaves_no_orphan_not_even_a_frozen_one(sim_flags):
    with Server(*sim_flags) as server:
        instances = server.instances()
        server.signal(next(iter(instances)), signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: all(is_gone(instance["pid"]) for instance in instances.values()))


def test_a_mistake_exits_2_with_a_message_and_no_traceback(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        mistakes = {
            "--instances": ["serve", SMOL, "--instances", "two"],
            "Can't listen": ["serve", SMOL, "--port", str(taken.getsockname()[1])],
            "isn't a folder": ["serve", "./no/such/model", "--port", "0"],
            "weights": ["serve", str(tmp_path), "--tokenizer", SMOL, "--port", "0"],
            "Can't reach": ["status", "--url", f"127.0.0.1:{closed.getsockname()[1]}"],
        }
        for named, args in mistakes.items():
            result = kvferry(*args)
            assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
            assert named in result.stderr.splitlines()[-1]

"""Several gateways behind one port, and a scheduler in a process of its own."""

import json
import os
import signal
import socket
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.harness.load import ENDLESS, assert_undisturbed, start_load
from tests.harness.server import Server, is_gone, kvferry, wait_for


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "records.jsonl"


@pytest.fixture(scope="module")
def shared_server(sim_flags, records):
    with Server(*sim_flags, "--gateways", 2, "--records", records) as server:
        yield server


@pytest.fixture
def server(shared_server):
    wait_for(lambda: len(shared_server.gateways()) == 2)
    shared_server.wait_until_idle()
    return shared_server


def one_stream_on_each_gateway(server):
    streams = {}
    while len(streams) < 2:
        stream = server.stream(**ENDLESS).until(1)
        if streams.setdefault(stream.summary["gateway"], stream) is not stream:
            stream.leave()
    return streams


def scheduler_of(server):
    return server.get("instances")["scheduler"]


def test_the_admin_routes_see_every_request_whichever_gateway_answers(server):
    streams = list(one_stream_on_each_gateway(server).values())
    ids = {stream.id for stream in streams}
    for stream in streams * 4:
        assert {r["id"] for r in server.get("requests")["requests"]} >= ids
        before = stream.summary["instance"]
        assert server.post(f"requests/{stream.id}/migrate").json()["instance"] != before
        assert server.post(f"requests/{stream.id}/migrate", to="nowhere").status_code == 409
    assert all(id in kvferry("status", "--url", server.url).stdout for id in server.gateways())
    for stream in streams:
        assert server.post(f"requests/{stream.id}/cancel").status_code == 200
        assert stream.finished().error["code"] == "cancelled"
    assert server.http.get("/admin/requests/none").status_code == 404


def test_a_dead_gateway_costs_only_its_own_connections(server, records):
    (victim, lost), (_, kept) = one_stream_on_each_gateway(server).items()
    os.kill(pid := server.gateways()[victim]["pid"], signal.SIGKILL)
    with pytest.raises(httpx.TransportError):
        lost.finished()
    wait_for(lambda: is_gone(pid))
    kept.until(len(kept.tokens) + 20)
    while len(server.gateways()) < 2 or victim in server.gateways():
        assert server.tokens(prompt=[1] * 7, max_tokens=3)
    assert len(kept.summary["attempts"]) == 1
    kept.leave()
    server.wait_until_idle()

    server.tokens(prompt=[1] * 77, max_tokens=1)
    wait_for(lambda: '"prompt_tokens":77' in records.read_text())
    arrivals = [json.loads(line)["arrival_s"] for line in records.read_text().splitlines()]
    assert arrivals == sorted(arrivals)


def test_sigterm_lets_one_gateway_finish_its_streams_and_leave_the_port_to_the_other(server):
    (leaving, stream), (staying, other) = one_stream_on_each_gateway(server).items()
    os.kill(pid := server.gateways()[leaving]["pid"], signal.SIGTERM)
    wait_for(lambda: f"{leaving}: Shutting down" in server.log)
    for _ in range(8):
        reply = server.complete(prompt=[1], max_tokens=1)
        assert server.get(f"requests/{reply['id']}")["gateway"] == staying
    stream.until(len(stream.tokens) + 10).leave()
    wait_for(lambda: is_gone(pid))
    other.leave()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_streams_flow_on_while_the_scheduler_is_replaced(server, how):
    endless, streams = server.stream(**ENDLESS).until(1), start_load(server)
    os.kill((old := scheduler_of(server))["pid"], how)
    late = server.stream(prompt=[9] * 30, max_tokens=5, ignore_eos=True)
    endless.until(len(endless.tokens) + 10)
    assert_undisturbed(server, [*streams, late])
    assert scheduler_of(server)["id"] != old["id"]
    wait_for(lambda: sum(instance["running"] for instance in server.instances().values()) == 1)
    assert server.post(f"requests/{endless.id}/migrate").status_code == 200
    endless.leave()


def test_a_drain_outlives_the_scheduler(server):
    stream = server.stream(**ENDLESS).until(1)
    os.kill(pid := scheduler_of(server)["pid"], signal.SIGSTOP)
    path = f"instances/{stream.summary['instance']}/drain"
    drain = server.in_background(server.post, path, restart=True)
    wait_for(lambda: server.instances("draining"))
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    assert drain.result().status_code == 200
    assert stream.summary["attempts"][-1]["reason"] == "drain"
    stream.leave()


def test_a_cordon_keeps_instances_off_until_it_is_lifted(server):
    def run(*args):
        return kvferry(*args, "--url", server.url)

    victim = next(iter(server.instances()))
    assert run("drain", victim, "--restart", "--cordon", "device").returncode == 0
    wait_for(lambda: "waits: cpu of 127.0.0.1 is cordoned" in run("status").stdout)
    assert server.tokens(prompt=[1], max_tokens=1)
    for mistake in (("cordon", "10.0.0.9"), ("uncordon", "127.0.0.1", "--device", "cuda:0")):
        refused = run(*mistake)
        assert (refused.returncode, "There are: " in refused.stderr) == (2, True)
    assert run("cordon", "127.0.0.1").returncode == 0
    assert server.http.get("/ready").status_code == 503
    waiting = server.in_background(server.tokens, prompt=[1], max_tokens=1)
    assert "Cordoned: nothing" in run("uncordon", "127.0.0.1").stdout
    assert waiting.result()


def test_internal_ports_are_on_loopback_and_tell_an_unknown_peer_nothing(server):
    family = psutil.Process(server.process.pid).children()
    ports = {s.laddr for p in family for s in p.net_connections() if s.status == "LISTEN"}
    internal = [port for port in ports if not server.url.endswith(f":{port.port}")]
    assert ({port.ip for port in ports}, len(internal)) == ({"127.0.0.1"}, 2)
    for port in internal:
        with socket.create_connection(port) as peer:
            peer.sendall(b"?" * 48)
            assert peer.makefile("rb").read()[16:] == bytes(32)


def test_a_second_server_cannot_share_the_port(server):
    second = kvferry("serve", "m", "--gateways", "2", "--port", server.url.rpartition(":")[2])
    assert (second.returncode, "Can't listen" in second.stderr) == (2, True)


def test_sigterm_lets_the_streams_of_every_gateway_finish(server):
    family = psutil.Process(server.process.pid).children()
    endless, streams = one_stream_on_each_gateway(server), start_load(server)
    server.process.terminate()
    assert all(stream.finished().finish == "length" for stream in streams)
    assert server.http.get("/ready").status_code == 503
    server.process.terminate()
    assert all(stream.finished().error["code"] == "shutting_down" for stream in endless.values())
    assert server.process.wait() == 0
    assert all(is_gone(process.pid) for process in family)
    assert "Traceback" not in server.log

"""Background responses outlive their gateway, and with a lasting store their whole server."""

import os
import signal
import stat
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness.background import BackgroundStream, background_body
from tests.harness.server import Server, is_gone, wait_for

TOKENS = 200
SHORT_LEASE = "--response-lease-s", 1


@pytest.fixture(scope="module")
def temp_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def shared_server(sim_flags, temp_folder):
    flags = *sim_flags, *SHORT_LEASE, "--gateways", 3, "--instances", 1
    with Server(*flags, env=os.environ | {"TMPDIR": str(temp_folder)}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    wait_for(lambda: len(shared_server.gateways()) >= 2)
    return shared_server


@pytest.fixture(scope="module")
def undisturbed(shared_server):
    stream = start(shared_server).finished(shared_server)
    assert [event["sequence_number"] for event in stream.events] == list(range(len(stream.events)))
    assert stream.events[-1]["response"]["usage"]["output_tokens"] == TOKENS
    return stream.comparable


def start(server):
    return BackgroundStream(server, background_body(TOKENS)).until(20)


def pid_of_holder(server, stream):
    return server.gateways()[server.get(f"requests/{stream.id}")["gateway"]]["pid"]


def test_every_gateway_has_a_response_as_soon_as_it_is_complete(server):
    previous = None
    for _ in range(8):
        body = {"input": "Go on.", "max_output_tokens": 2, "previous_response_id": previous}
        made = server.http.post("/v1/responses", json=body).raise_for_status().json()
        previous = made["id"]
        assert server.http.get(f"/v1/responses/{previous}").json() == made


def test_a_frozen_gateway_adds_nothing_after_its_response_was_taken_over(server, undisturbed):
    stream = start(server)
    os.kill(pid := pid_of_holder(server, stream), signal.SIGSTOP)
    try:
        wait_for(lambda: f"Continuing {stream.id}" in server.log)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert stream.finished(server).comparable == undisturbed
    assert not is_gone(pid)
    assert server.http.get(f"/v1/responses/{stream.id}").json() == stream.events[-1]["response"]
    server.wait_until_idle(instances=1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda one: one.name)
def test_another_gateway_continues_the_stream_of_one_that_ends(server, undisturbed, number):
    stream = start(server)
    os.kill(pid := pid_of_holder(server, stream), number)
    assert stream.broken().finished(server).comparable == undisturbed
    assert f"Continuing {stream.id}" in server.log
    wait_for(lambda: is_gone(pid))
    assert server.get(f"requests/{stream.id}")["output_tokens"] == TOKENS


def test_a_restarted_server_continues_from_a_lasting_store(sim_flags, undisturbed, tmp_path):
    store = "--response-store", f"sqlite:{tmp_path}/responses.db"
    flags = *sim_flags, *SHORT_LEASE, *store, "--instances", 1
    with Server(*flags) as killed:
        stream = start(killed)
        for process in (killed.process, *psutil.Process(killed.pid).children()):
            process.kill()
        stream.broken()
    with Server(*flags) as restarted:
        assert stream.finished(restarted).comparable == undisturbed
        assert f"Continuing {stream.id}" in restarted.log


def test_the_default_store_is_private_and_goes_even_with_a_killed_server(server, temp_folder):
    server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1})
    files = list(temp_folder.rglob("responses.db*"))
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700
    children = psutil.Process(server.pid).children()
    server.process.kill()
    wait_for(lambda: all(is_gone(child.pid) for child in children))
    assert not list(temp_folder.rglob("responses.db*"))

"""Keys, queue limits, and clients that don't read."""

import httpx
import pytest

from tests.harness.in_process import InProcessServer
from tests.harness.load import ENDLESS
from tests.harness.server import kvferry, raw_post, wait_for


@pytest.fixture(scope="module")
def server(sim_flags):
    limits = "--instances", 1, "--max-num-seqs", 1, "--max-queued", 1, "--keep-alive-s", 0.1
    with InProcessServer(
        *sim_flags, *limits, "--api-key", "k", "--admin-key", "k", key="k"
    ) as server:
        yield server


def test_keys_guard_their_routes_but_not_the_probes(server):
    for key in ({}, {"Authorization": "Bearer wrong"}):
        for path in ("v1/completions", "v1/embeddings"):
            assert httpx.post(f"{server.url}/{path}", headers=key).status_code == 401
        assert httpx.get(f"{server.url}/admin/instances", headers=key).status_code == 401
        assert httpx.get(f"{server.url}/ready", headers=key).status_code == 200
    assert "--admin-key" in kvferry("status", "--url", server.url).stderr
    assert kvferry("status", "--url", server.url, "--admin-key", "k").returncode == 0


def test_a_queued_stream_is_kept_alive_and_one_more_is_told_to_retry(server):
    running = server.stream(**ENDLESS).until(1)
    queued = server.stream(**ENDLESS)
    wait_for(lambda: queued.comments >= 2)
    assert server.get("instances")["queued"] == 1

    refused = server.http.post("/v1/completions", json=ENDLESS | {"stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "--max-queued" in refused.json()["error"]["message"]

    queued.leave()
    wait_for(lambda: server.get("instances")["queued"] == 0)
    running.leave()
    server.wait_until_idle(instances=1)


def test_a_client_that_never_reads_is_cancelled():
    flags = "--engine", "sim", "--instances", 1, "--write-timeout-s", 0.5
    ask = raw_post("/v1/completions", ENDLESS | {"stream": True, "max_tokens": 900_000})
    with InProcessServer(*flags, "--served-model-name", "x" * 5000) as server, server.connect(ask):
        (request,) = wait_for(lambda: server.get("requests")["requests"])
        wait_for(lambda: server.get(f"requests/{request['id']}")["state"] == "cancelled")
        server.wait_until_idle(instances=1)


def test_a_completion_with_many_choices_neither_fills_the_queue_nor_is_refused_by_it(sim_flags):
    with InProcessServer(*sim_flags, "--max-num-seqs", 4, "--max-queued", 20) as server:
        many = server.in_background(server.complete, prompt=["a"] * 30, n=4, max_tokens=8)
        while not many.done():
            assert server.get("instances")["queued"] <= 16
            assert server.tokens(prompt="b", max_tokens=1)
        assert many.result()["usage"]["completion_tokens"] == 30 * 4 * 8

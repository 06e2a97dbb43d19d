"""The response store in a real Redis."""

import os
import signal
from contextlib import ExitStack, closing

import psutil
import pytest
import redis

from kvferry.gateway.response_store.backend import FormatVersionError
from kvferry.gateway.response_store.location import open_store
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from tests.harness.background import BackgroundStream, background_body
from tests.harness.response_store import ResponseStoreContract
from tests.harness.server import Server, wait_for
from tests.stores.servers import Redis


@pytest.fixture
def running(tmp_path):
    with Redis(tmp_path) as server:
        yield server.start()


@pytest.fixture
def open_with(running):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(open_store(ResponseStoreSettings(running.url, **settings), None))
        )


class TestRedis(ResponseStoreContract):
    pass


def test_keys_of_another_format_are_refused(running, open_with):
    with redis.Redis.from_url(running.url) as client:
        client.set("kvferry:responses:version", 2)
    with pytest.raises(FormatVersionError, match="version 2"):
        open_with().check()


def test_a_server_outlives_a_gateway_and_the_faults_of_its_store(running, sim_flags):
    flags = *sim_flags, "--gateways", 2, "--instances", 1, "--response-lease-s", 1
    with Server(*flags, env=os.environ | {"KVFERRY_RESPONSE_STORE": running.url}) as server:

        def create(**more):
            return server.http.post("/v1/responses", json={"input": "Hi", "max_tokens": 2} | more)

        def start():
            return BackgroundStream(server, background_body(150)).until(20)

        for child in psutil.Process(server.pid).children():
            assert "sesame" not in str((child.environ(), child.cmdline()))
        undisturbed = start().finished(server).comparable

        stream = start()
        running.process.send_signal(signal.SIGSTOP)
        assert create(store=False).status_code == 200
        running.process.send_signal(signal.SIGCONT)
        assert stream.finished(server).comparable == undisturbed

        stream = start()
        holder = server.get(f"requests/{stream.id}")["gateway"]
        os.kill(server.gateways()[holder]["pid"], signal.SIGKILL)
        assert stream.broken().finished(server).comparable == undisturbed

        with redis.Redis.from_url(running.url) as client:
            client.config_set("maxmemory", 1)
        assert create().status_code == 503
        assert server.http.get(f"/v1/responses/{stream.id}").status_code == 200

        running.kill()
        assert create().json()["error"]["code"] == "response_store_unavailable"
        assert server.http.get(f"/v1/responses/{stream.id}").status_code == 503
        assert create(store=False).status_code == 200
        running.start()
        wait_for(lambda: create().status_code == 200)
        assert "sesame" not in server.log

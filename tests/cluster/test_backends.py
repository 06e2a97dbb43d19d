"""Every backend that needs a library, alone; and every backend with a real model."""

import os
import signal
from unittest.mock import patch

import psutil
import pytest

from kvferry.launcher.ray.cluster import ray_cluster
from tests.backends import BackendConformance, End
from tests.harness.server import Server, is_gone, wait_for
from tests.models import assert_equal_but_for_a_near_tie, generate

TOKENS = 60


class TestLibraries(BackendConformance):
    @pytest.fixture(scope="class", params=["gloo", "grpc", "kvtransfer"])
    @classmethod
    def backend(cls, request):
        return request.param


class TestRayRpc(BackendConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls):
        return "rayrpc"

    @pytest.fixture(scope="class")
    @classmethod
    def host(cls):

        with patch.dict(os.environ), ray_cluster(None):
            import ray

            from kvferry.kv.transfer.rayrpc import BlockServer

            kind = ray.remote(type("RayEnd", (End, BlockServer), {}))

            def in_an_actor(*args):
                actor = kind.options(name=os.urandom(4).hex(), num_cpus=0).remote(*args)

                def call(name, *args):
                    try:
                        return ray.get(getattr(actor, name).remote(*args))
                    except ray.exceptions.RayActorError as error:
                        raise EOFError from error

                return call

            yield in_an_actor


@pytest.fixture(scope="module")
def prompt(tokenizer):
    story = "The ferry left at dawn and came back at dusk. " * 30
    return tokenizer.encode(story, special_tokens=False)


@pytest.fixture(scope="module")
def undisturbed(prompt, stock):
    return generate(stock, prompt, TOKENS, eos_token_id=None)


@pytest.mark.parametrize("backend", ["shm", "tcp", "gloo", "grpc", "kvtransfer", "rayrpc"])
def test_a_real_request_migrates_unchanged_and_outlives_a_frozen_source(
    backend, prompt, undisturbed, stock
):
    body = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True}
    flags = "--device", "cpu", "--kv-blocks", 200, "--heartbeat-timeout-s", 60
    on_ray = ("--runtime", "ray") * (backend == "rayrpc")
    with Server(*flags, *on_ray, "--migration-backend", backend) as server:
        stream = server.stream(**body).until(2)
        pid = server.signal(stream.summary["instance"], signal.SIGSTOP)
        refused = server.post(f"requests/{stream.id}/migrate")
        os.kill(pid, signal.SIGCONT)
        assert (refused.status_code, "copying its blocks failed" in refused.text) == (409, True)
        moved = server.post(f"requests/{stream.id}/migrate")
        assert moved.status_code == 200, moved.text

        _, attempt = stream.finished().summary["attempts"]
        assert (attempt["backend"], attempt["computed_tokens"]) == (backend, 1)
        assert attempt["fetched_bytes"] >= len(prompt) * 46080
        assert_equal_but_for_a_near_tie(stream.tokens, undisturbed, prompt, stock)
        server.wait_until_idle()

        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = [s for p in family for s in p.net_connections() if s.status == "LISTEN"]
        assert {s.laddr.ip.removeprefix("::ffff:") for s in listening} <= {"127.0.0.1"}
        server.process.terminate()
        assert server.process.wait() == 0
        wait_for(lambda: all(is_gone(process.pid) for process in family))

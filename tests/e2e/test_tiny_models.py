"""Expert parallelism, small pools and disaggregation, on the torch engine with tiny models."""

import random
import signal

import pytest

from tests.harness.load import lose_a_rank
from tests.harness.server import Server, wait_for
from tests.models import SMOL, assert_equal_but_for_a_near_tie, assert_greedy, generate, save_tiny

BLOCK_SIZE = 16
ON_CPU = "--tokenizer", SMOL, "--device", "cpu"


class TestThreeUnitsOfTwo:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("experts")
        network = save_tiny(folder, "granitemoe", max_position_embeddings=1024)
        units = "--instances", 6, "--unit-size", 2, "--enable-expert-parallel"
        with Server(*ON_CPU, *units, "--kv-blocks", 512, model=folder) as server:
            server.network = network
            yield server

    def test_a_lone_request_gets_the_output_of_one_process(self, server):
        assert "Rank 0 of 2 has experts 0 to 2 of 5" in server.log
        assert "Rank 1 of 2 has experts 3 to 4 of 5" in server.log
        for prompt in [5], random.Random(0).choices(range(3, 200), k=600):
            tokens = server.tokens(prompt=prompt, max_tokens=40, ignore_eos=True)
            expected = generate(server.network, prompt, 40, eos_token_id=None)
            assert_equal_but_for_a_near_tie(tokens, expected, prompt, server.network)

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
    def test_the_surviving_ranks_requests_go_on_with_their_kv(self, server, number):
        prompts = [random.Random(number * 100 + n).choices(range(3, 200), k=100) for n in range(12)]
        streams = [server.stream(prompt=p, max_tokens=300, ignore_eos=True) for p in prompts]
        stranded = lose_a_rank(server, [stream.until(2) for stream in streams], number)
        wait_for(lambda: len(server.instances("broken")) == 2 or server.instances("starting"))
        assert {stream.finished().finish for stream in streams} == {"length"}
        for stream in stranded:
            _, moved = stream.summary["attempts"]
            assert moved["reason"] == "failover"
            assert moved["computed_tokens"] <= 2 * BLOCK_SIZE < moved["reused_tokens"]
        for stream, prompt in zip(streams, prompts, strict=True):
            assert len(stream.tokens) == 300
            assert_greedy(stream.tokens, prompt, server.network)
        server.wait_until_idle(instances=6)


def test_with_small_pools_every_request_finishes_with_the_right_tokens(tmp_path):
    """A pool can't hold two of the three long answers, and there are two pools."""
    network, rng = save_tiny(tmp_path, max_position_embeddings=1024), random.Random(0)
    shapes = [(rng.choices(range(3, 200), k=n), out) for n, out in [(120, 500), (200, 30)] * 3]
    with Server(*ON_CPU, "--kv-blocks", 200, "--block-size", 4, model=tmp_path) as server:
        streams = [server.stream(prompt=p, max_tokens=n, ignore_eos=True) for p, n in shapes]
        for stream, (prompt, count) in zip([s.finished() for s in streams], shapes, strict=True):
            assert len(stream.tokens) == count
            assert_greedy(stream.tokens, prompt, network)
        reasons = {a["reason"] for stream in streams for a in stream.summary["attempts"]}
        assert reasons & {"balance", "preempt"}
        server.wait_until_idle()


def test_disaggregated_output_is_that_of_transformers(tmp_path):
    network = save_tiny(tmp_path, max_position_embeddings=1024)
    with Server(*ON_CPU, "--disaggregate", "static", "--kv-blocks", 200, model=tmp_path) as server:
        role_of = {id: instance["role"] for id, instance in server.instances().items()}
        for prompt_tokens, count in (300, 8), (17, 2), (40, 1):
            prompt = random.Random(prompt_tokens).choices(range(3, 200), k=prompt_tokens)
            reply = server.complete(prompt=prompt, max_tokens=count, ignore_eos=True)
            expected = generate(network, prompt, count, eos_token_id=None)
            tokens = reply["choices"][0]["token_ids"]
            assert_equal_but_for_a_near_tie(tokens, expected, prompt, network)
            attempts = [
                (role_of[a["instance"]], a["reason"], a["first_index"], a["computed_tokens"])
                for a in server.get(f"requests/{reply['id']}")["attempts"]
            ]
            path = [("prefill", "dispatch", 0, prompt_tokens), ("decode", "handoff", 1, 1)]
            assert attempts == path[:count]
        server.wait_until_idle()

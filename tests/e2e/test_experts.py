"""Real expert parallelism, on a tiny random model."""

import random
import signal

import pytest

from tests.e2e.load import lose_a_rank
from tests.e2e.server import Server, wait_for
from tests.models import SMOL, assert_equal_but_for_a_near_tie, assert_greedy, generate, save_tiny

BLOCK_SIZE = 16


class TestThreeUnitsOfTwo:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("experts")
        network = save_tiny(folder, "granitemoe", max_position_embeddings=1024)
        units = "--instances", 6, "--unit-size", 2, "--enable-expert-parallel"
        flags = "--tokenizer", SMOL, "--device", "cpu", "--kv-blocks", 512
        with Server(*units, *flags, model=folder) as server:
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

"""The copies between vLLM's workers, with the real NIXL on host tensors."""

import time
from contextlib import suppress

import psutil
import pytest
import torch

from kvferry.engines.vllm.cache.nixl_pairs import MOST_PAIRS, NixlPairs
from kvferry.kv.transfer.nixl_agent import configure
from tests.gpu.test_connector_copies import Cache
from tests.harness.server import wait_for

PAGES = [(0, 1), (1, 2), (0, 3)]


class Worker(Cache):
    def __init__(self, seed, timeout_s=5):
        super().__init__("cpu", seed)
        configure("127.0.0.1", "tcp")
        self.pairs = NixlPairs(self.shards, batch_pages=4, timeout_s=timeout_s)


@pytest.fixture
def paired():
    source, target = Worker(0), Worker(1)
    source.pairs.open(0, target.pairs.open(1, None))
    yield source, target
    source.pairs.close(0)
    target.pairs.close(1)


def test_pages_of_each_group_move_and_nothing_else_changes(paired):
    source, target = paired
    expected = target.raw.clone()
    expected[:, [5, 0]], expected[0, 7] = source.raw[:, [1, 3]], source.raw[0, 2]
    source.pairs.push(0, PAGES, time.monotonic() + 5)
    target.pairs.scatter(1, [(0, 5), (1, 7), (0, 0)])
    assert torch.equal(target.raw, expected)


def test_a_push_alone_leaves_the_cache_as_it_was(paired):
    source, target = paired
    expected = target.raw.clone()
    source.pairs.push(0, PAGES, time.monotonic() + 5)
    assert torch.equal(target.raw, expected)


def test_the_error_of_a_push_keeps_no_closed_agent_running(paired):
    source, target = paired
    target.pairs.close(1)
    with pytest.raises((ConnectionError, TimeoutError)) as caught:
        source.pairs.push(0, PAGES, time.monotonic() + 5)
    listening = {s.fd for s in psutil.Process().net_connections() if s.status == "LISTEN"}
    source.pairs.close(0)
    wait_for(lambda: listening - {s.fd for s in psutil.Process().net_connections()}, within_s=10)
    assert caught.traceback


def test_a_push_that_is_late_writes_nothing(paired):
    source, target = paired
    with pytest.raises(TimeoutError):
        source.pairs.push(0, PAGES, time.monotonic())
    target.pairs.scatter(1, [(0, 5)])
    assert not target.raw[:, 5].any()


def test_pairs_are_bounded_and_a_closed_reader_makes_room_after_a_rest():
    pairs = Worker(0, timeout_s=0.1).pairs
    addresses = [pairs.open(pair, None).address for pair in range(MOST_PAIRS)]
    assert len(set(addresses)) == MOST_PAIRS
    with pytest.raises(ConnectionError, match="in use"):
        pairs.open(MOST_PAIRS, None)
    pairs.close(3)
    closed_at = time.monotonic()

    def reopened():
        with suppress(ConnectionError):
            return pairs.open(MOST_PAIRS, None)

    assert wait_for(reopened).address == addresses[3]
    assert time.monotonic() > closed_at + 1
    for pair in range(MOST_PAIRS + 1):
        pairs.close(pair)

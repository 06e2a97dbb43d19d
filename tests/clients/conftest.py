"""`inside.sh` runs these tests with the clients' Python, so they import the clients directly."""

import sys
from pathlib import Path

import pytest

from tests.clients.prompts import ENDLESS, KEY, MAX_MODEL_LEN, POOL_TOKENS, SEQUENCES, cancel_all
from tests.harness.server import Server, wait_for


@pytest.fixture(scope="session")
def program():
    """Gives the path of a program in the clients' environment, such as `schemathesis`."""

    def find(name):
        path = Path(sys.executable).with_name(name)
        assert path.exists(), f"{path} is missing. Run these tests with `./run test clients`."
        return str(path)

    return find


@pytest.fixture(scope="session")
def sim(tmp_path_factory):
    """It needs `KEY`, and is slow enough to catch a request in flight."""
    profile = tmp_path_factory.mktemp("profile") / "slow.yaml"
    profile.write_text(f"base_ms: 10\nblock_size: 16\nkv_blocks: {POOL_TOKENS // 16}\n")
    engine = "--engine", "sim", "--profile", profile, "--max-model-len", MAX_MODEL_LEN
    limits = "--instances", 1, "--max-num-seqs", SEQUENCES, "--max-queued", SEQUENCES
    with Server(*engine, *limits, "--api-key", KEY, key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def real():
    """For what needs a grammar."""
    with Server("--instances", 1) as server:
        yield server


@pytest.fixture
def full(sim):
    """`sim`, with its batch and its queue full."""
    for _ in range(SEQUENCES):
        sim.stream(**ENDLESS).until(1)
    for _ in range(SEQUENCES):
        sim.in_background(sim.http.post, "/v1/completions", json=ENDLESS)
    wait_for(lambda: sim.get("instances")["queued"] == SEQUENCES)
    yield sim
    cancel_all(sim)

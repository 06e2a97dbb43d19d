import psutil
import pytest

from tests.agents.manual import CONTEXT, FLAGS, KEY
from tests.agents.programs import ClaudeCode, Codex
from tests.families import FAMILIES
from tests.harness.scripted import serving
from tests.harness.server import Server


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.exit("The agents call their makers. Run these tests with `./run test agents`.", 2)


@pytest.fixture(scope="session")
def server():
    """At the manual's port, which is free in the namespace."""
    flags = *FLAGS, "--port", 8000, "--kv-blocks", CONTEXT
    with serving(FAMILIES["qwen3.5"], *flags, context=CONTEXT, key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def sim(server):
    flags = "--engine", "sim", "--profile", "instant", "--instances", 2
    with Server(*FLAGS, *flags, model=server.model, key=KEY) as sim:
        yield sim


@pytest.fixture(scope="session", params=[Codex, ClaudeCode])
def kind(request):
    return request.param

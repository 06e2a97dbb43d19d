"""A server started from a config in Llumnix's format."""

import pytest

from tests.live.server import Server

KEY = "from-the-file"
CONFIG = f"""\
SERVER:
  HOST: '127.0.0.1'
  PORT: 1234
  API_KEY: '{KEY}'
  REQUEST_OUTPUT_QUEUE_TYPE: "zmq"
  LAUNCH_RAY_CLUSTER: False

MANAGER:
  INITIAL_INSTANCES: 2
  DISPATCH_POLICY: 'load'
  ENABLE_ROUTINE_MIGRATION: True
  POLLING_INTERVAL: 0.05

INSTANCE:
  SIMULATOR_MODE: True
  ENABLE_DEFRAG: True
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, sim_flags):
    (config := tmp_path_factory.mktemp("llumnix") / "llumnix.yml").write_text(CONFIG)
    *_, profile = sim_flags
    with Server("--config", config, "--profile", profile, key=KEY) as server:
        yield server


def test_the_file_starts_a_cluster_and_a_flag_beats_it(server):
    assert [instance["engine"] for instance in server.instances().values()] == ["sim", "sim"]
    assert len(server.tokens(prompt="Hello", max_tokens=3, ignore_eos=True)) == 3
    assert not server.url.endswith(":1234")


def test_the_files_key_guards_the_server_and_stays_out_of_the_log(server):
    body, wrong = {"prompt": "Hello"}, {"Authorization": "Bearer another"}
    assert server.http.post("/v1/completions", json=body, headers=wrong).status_code == 401
    assert KEY not in server.log


def test_the_log_gives_the_policy_and_warns_once(server):
    assert "The policy is llumnix, with routine migration on" in server.log
    assert server.log.count("POLLING_INTERVAL") == 1

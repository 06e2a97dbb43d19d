"""A server started from a config in Llumnix's format."""

import json
import time
from itertools import pairwise

import httpx
import pytest

from tests.harness.in_process import InProcessServer
from tests.harness.load import ENDLESS
from tests.harness.server import wait_for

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
    with InProcessServer("--config", config, "--profile", profile, key=KEY) as server:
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


ASK = {"prompt": "A ferry", "temperature": 0.8, "seed": 1, "max_tokens": 12, "ignore_eos": True}


def texts(server, **more):
    return [choice["text"] for choice in server.complete(**ASK, **more)["choices"]]


def test_generate_answers_with_the_prompt_and_each_output(server):
    reply = server.http.post("/generate", json=ASK | {"n": 2, "best_of": 2, "top_k": -1})
    assert reply.json() == {"text": ["A ferry" + text for text in texts(server, n=2)]}


def test_a_streamed_generate_repeats_its_object_as_it_grows(server):
    *records, rest = server.http.post("/generate", json=ASK | {"stream": True}).content.split(b"\0")
    growing = [json.loads(record)["text"][0] for record in records]
    assert (rest, growing[-1]) == (b"", "A ferry" + texts(server)[0])
    assert len(growing) > 1
    assert all(later.startswith(text) for text, later in pairwise(growing))


def test_a_streamed_generate_that_fails_ends_with_the_error(server):
    with server.http.stream("POST", "/generate", json=ENDLESS | {"stream": True}) as response:
        (request,) = server.get("requests")["requests"]
        server.post(f"requests/{request['id']}/cancel")
        assert json.loads(response.read().split(b"\0")[-2])["error"]["code"] == "cancelled"


def test_generate_benchmark_times_each_token(server):
    began = time.time()
    reply = server.http.post("/generate_benchmark", json=ASK | {"best_of": 1}).json()
    stamps, gaps_ms = zip(*reply.pop("per_token_latency"), strict=True)
    assert server.get(f"requests/{reply.pop('request_id')}")["output_tokens"] == len(stamps) == 12
    assert began < stamps[0] <= stamps[-1] < time.time()
    assert 0 < sum(gaps_ms) < (time.time() - began) * 1000
    assert reply == {"generated_text": texts(server)[0], "num_output_tokens_cf": 12}


@pytest.mark.parametrize("route", ["/generate", "/generate_benchmark"])
def test_its_routes_need_the_key_and_name_what_they_cant_do(server, route):
    assert httpx.post(server.url + route, json=ASK).status_code == 401
    for bad in ({"best_of": 3}, {"use_beam_search": True}, {"prompt": ["a"]}):
        response = server.http.post(route, json=ASK | bad)
        assert response.status_code == 400
        assert next(iter(bad)) in response.json()["error"]["message"]


def test_is_ready_is_true_or_false_and_needs_no_key(server):
    assert httpx.get(f"{server.url}/is_ready").json() is True
    stream = server.stream(**ENDLESS).until(1)
    server.stop()
    wait_for(lambda: httpx.get(f"{server.url}/is_ready").json() is False)
    stream.leave()

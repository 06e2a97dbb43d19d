"""What a release documents keeps working, and what users stored with it opens whole."""

import argparse
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
import yaml

import kvferry.observe
import kvferry.policy
from kvferry.__main__ import make_parser
from kvferry.cli.config import options
from kvferry.engines.sim.profile import choose_profile
from kvferry.gateway.api.app import make_app
from kvferry.gateway.api.responses.items import listed_items
from kvferry.gateway.api.serving import GenerationRoutes
from kvferry.gateway.api.stored.history import items_of
from kvferry.gateway.api.stored.records import StoredJob, read_progress
from kvferry.gateway.api.stored.routes import ResponseRoutes
from kvferry.gateway.response_store.location import open_store
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.attempts import Request
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.prometheus import Prometheus
from kvferry.observe.records import Arrival
from kvferry.protocol.types import SamplingParams
from kvferry.simulator.workloads.traces import read_trace

RELEASED = Path(__file__).parents[1] / "released"
DOCUMENTED = dict(
    re.findall(r"^(\w.*?):(.*(?:\n .*)*)", (RELEASED / "surface.txt").read_text(), re.MULTILINE)
)


def flags_of(parser):
    yield parser.prog, {flag for action in parser._actions for flag in action.option_strings}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


@pytest.fixture(scope="module")
def surface():
    serving = GenerationRoutes(Mock(), Mock(), settings := GatewaySettings())
    responses = ResponseRoutes(Mock(), serving, Mock(), Mock(), settings, lease_s=1)
    routes = make_app(Mock(), Mock(), Mock(), settings, Mock(), serving, responses).routes
    return dict(flags_of(make_parser())) | {
        "routes": {f"{method}:{r.path}" for r in routes for method in r.methods},
        "metrics": set(re.findall(r"# TYPE kvferry_(\w+)", Prometheus().text().decode())),
        "kvferry.policy": set(dir(kvferry.policy)),
        "kvferry.observe": set(dir(kvferry.observe)),
    }


@pytest.mark.parametrize("group", DOCUMENTED)
def test_no_documented_name_is_gone(surface, group):
    assert set(DOCUMENTED[group].split()) - surface[group] == set()


@pytest.fixture
def load(monkeypatch):
    monkeypatch.chdir(RELEASED)
    return lambda *argv: options.load(ServeSettings, make_parser().parse_args(["serve", *argv]), {})


def test_a_stored_config_and_its_profile_open_whole(load):
    settings = load("--config", "config.yaml")
    assert (settings.model.model, settings.server.api_key) == ("a/model", ("0123",))
    assert (settings.cluster.instances, settings.scheduling.max_queued) == (3, 50)
    assert (settings.policy.policy, settings.requests.enable_prefix_caching) == ("llumnix", False)
    stored = yaml.safe_load((RELEASED / "profile.yaml").read_text())
    assert stored.items() <= msgspec.structs.asdict(choose_profile(settings.engine)).items()


def test_a_stored_json_config_opens_whole(load):
    flags = "a/model --no-observe --drain-timeout-s 10 --upstream http://a --upstream http://b"
    assert load("--config", "config.json") == load(*flags.split())


def test_a_stored_llumnix_config_opens_whole(load):
    flags = (
        "m --port 1234 --instances 4 --policy llumnix --migrate-out-threshold=-0.5 "
        "--no-enable-defrag --migration-backend gloo --request-migration-policy lcr"
    )
    assert load("m", "--config", "llumnix.yaml") == load(*flags.split())


def test_a_stored_trace_opens_whole():
    expected = [Arrival(0, 396, 109, -1, (7,)), Arrival(4.5, 1374, 44, 0, (7, 8, 9))]
    assert read_trace(RELEASED / "trace.csv") == expected


def test_stored_records_open_whole():
    rows = [json.loads(line) for line in (RELEASED / "records.jsonl").read_text().splitlines()]
    start_s = rows[0]["arrival_s"]
    assert read_trace(RELEASED / "records.jsonl") == [
        Arrival(
            round(row["arrival_s"] - start_s, 6),
            row["prompt_tokens"],
            row["output_tokens"],
            row["priority"],
        )
        for row in rows
    ]


def test_a_stored_response_store_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript((RELEASED / "responses.sql").read_text())
    with closing(open_store(ResponseStoreSettings(f"sqlite:{tmp_path}/db"), "")) as store:
        claim = store.claim(["a model that is gone"])
        items = listed_items(claim.id, list(items_of(store.conversation(claim.id, ""))))
        progress, end = read_progress(store, claim.id, "")
    assert [item["role"] for item in items] == ["user", "assistant", "user"]
    job = StoredJob.decode(claim.job)
    assert job.parse().messages[-1].content == "Two"
    request = job.restore(Request("", [], SamplingParams(1)), claim.id, progress)
    assert (request.sampling.seed, request.sampling.max_tokens) == (7, 500)
    assert list(request.prompt) == job.prompt
    assert len(progress.tokens) == end.tokens > 0

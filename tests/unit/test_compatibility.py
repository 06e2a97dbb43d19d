"""What has been released keeps working."""

import argparse
import json
from pathlib import Path
from unittest.mock import Mock

import kvferry.observe
import kvferry.policy
from kvferry.__main__ import make_parser
from kvferry.cli.config import options
from kvferry.engines.sim.profile import choose_profile
from kvferry.gateway.api.app import make_app
from kvferry.gateway.settings import GatewaySettings
from kvferry.launcher.settings import ServeSettings
from kvferry.simulator.workloads.traces import read_trace

RELEASED = Path(__file__).parents[1] / "released"


def flags_of(parser):
    yield parser.prog, {flag for action in parser._actions for flag in action.option_strings}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


def surface():
    routes = make_app(Mock(), Mock(), Mock(), GatewaySettings()).routes
    return dict(flags_of(make_parser())) | {
        "routes": {f"{method}:{r.path}" for r in routes for method in r.methods - {"HEAD"}},
        "kvferry.policy": set(kvferry.policy.__all__),
        "kvferry.observe": set(kvferry.observe.__all__),
    }


def test_no_public_name_goes_and_each_new_one_is_listed():
    listed = {}
    for line in (RELEASED / "surface.txt").read_text().splitlines():
        group, _, names = line.partition(": ")
        listed.setdefault(group, set()).update(names.split())
    assert surface() == listed


def test_a_stored_config_and_its_profile_open_whole(monkeypatch):
    monkeypatch.chdir(RELEASED)
    args = make_parser().parse_args(["serve", "--config", "config.yaml"])
    settings = options.load(ServeSettings, args, {})
    assert (settings.model.model, settings.server.api_key) == ("a/model", ("0123",))
    assert (settings.cluster.instances, settings.scheduling.max_queued) == (3, 50)
    assert (settings.policy.policy, settings.requests.enable_prefix_caching) == ("llumnix", False)
    profile = choose_profile(settings.engine)
    assert (profile.base_ms, profile.context_token_ms, profile.kv_blocks) == (30, 0.0012, 851)


def test_stored_records_open_whole():
    rows = map(json.loads, (RELEASED / "records.jsonl").read_text().splitlines())
    arrivals = read_trace(RELEASED / "records.jsonl")
    stored = [(row["prompt_tokens"], row["output_tokens"], row["priority"]) for row in rows]
    assert [(a.prompt_tokens, a.output_tokens, a.priority) for a in arrivals] == stored

import json

import pytest

from tests.live.server import kvferry


def test_without_the_routers_it_measures_kvferry_and_says_how_to_get_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = kvferry("bench", "gateway", "--part", "first-token", "--rounds", "1", "--json")
    assert "pip install vllm-router sglang-router" in run.stderr
    added = json.loads(run.stdout)["added_to_first_token_ms"]
    assert [list(row) for row in added.values()] == [["kvferry"]] * 2

    refused = kvferry("bench", "gateway", "--routers", "nowhere")
    assert (refused.returncode, "nowhere/bin/pip install" in refused.stderr) == (2, True)


def test_the_cost_of_observing_is_the_share_of_throughput_that_is_lost():
    cost = json.loads(kvferry("bench", "observe", "--rounds", "1", "--json").stdout)
    assert cost["loss"] == pytest.approx(1 - cost["observed"] / cost["without"])
    assert cost["exporter"] > 0

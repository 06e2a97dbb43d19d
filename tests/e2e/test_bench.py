import json
import sys

import psutil
import pytest

from tests.e2e.server import kvferry, wait_for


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


@pytest.mark.parametrize("benchmark", ["gateway", "observe"])
def test_sigterm_stops_the_servers_of_a_benchmark_too(benchmark):
    with psutil.Popen([sys.executable, "-m", "kvferry", "bench", benchmark]) as bench:
        try:
            wait_for(lambda: any("serve" in child.cmdline() for child in bench.children()))
            started = bench.children()
        finally:
            bench.terminate()
        assert bench.wait() == 130
    assert not [process for process in started if process.is_running()]

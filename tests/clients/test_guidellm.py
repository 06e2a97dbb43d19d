"""A short benchmark by guidellm, whose counts must be the server's."""

import json
import os
import subprocess

import pytest

from tests.clients.prompts import KEY, SEQUENCES

REQUESTS, OUTPUT_TOKENS = 12, 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_benchmark_has_no_errors_and_counts_as_the_server_does(sim, program, tmp_path, route):
    before = sim.metrics()
    options = [
        f"--backend=kind=openai_http,target={sim.url},api_key={KEY},request_format={route}",
        f"--profile=kind=concurrent,streams={SEQUENCES}",
        f"--constraint=kind=max_requests,count={REQUESTS}",
        "--constraint=kind=max_duration,seconds=60",
        f"--data=kind=synthetic_text,prompt_tokens=64,output_tokens={OUTPUT_TOKENS}",
        "--output=kind=json,path=report.json",
        "--disable-progress",
    ]
    subprocess.run(
        [program("guidellm"), "run", *options],
        cwd=tmp_path,
        env=os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"},  # Each takes seconds to start.
        timeout=300,
        check=True,
    )

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics, counted = benchmark["metrics"], sim.metrics() - before
    totals = {"successful": REQUESTS, "errored": 0, "incomplete": 0, "total": REQUESTS}
    assert metrics["request_totals"] == totals
    assert counted["requests_total"] == counted["requests_total length"] == REQUESTS
    assert counted["output_tokens_total"] == REQUESTS * OUTPUT_TOKENS
    for kind in ("prompt", "output"):
        reported = metrics[f"{kind}_token_count"]["successful"]["total_sum"]
        assert reported == counted[f"{kind}_tokens_total"]

import json

from tests.harness.server import kvferry
from tests.stores.servers import Redis


def test_the_benchmark_compares_a_computed_prompt_with_the_same_from_the_store(tmp_path):
    (profile := tmp_path / "slow.yaml").write_text("base_ms: 100\nprefill_token_ms: 10\n")
    flags = "--engine", "sim", "--profile", profile, "--prompt-tokens", "100", "--rounds", "1"
    with Redis(tmp_path) as store:
        run = kvferry("bench", "store", *flags, "--kv-store", store.start().url, "--json")
    rows = {row["where"]: row for row in json.loads(run.stdout)}
    assert list(rows) == ["computed", "other instance", "after restart"]
    assert (rows["computed"]["cached_tokens"], rows["after restart"]["cached_tokens"]) == (0, 96)
    assert all(row["same_token"] for row in rows.values())

    refused = kvferry("bench", "store", *flags)
    assert (refused.returncode, "needs a --kv-store" in refused.stderr) == (2, True)

"""`kvferry check` on the torch and sim engines."""

import re
import socket

from tests.harness.check import ALL_OK, ZERO_A_LAYER, run_check
from tests.harness.server import Server, environment_with, succeed
from tests.harness.upstream import stand_in
from tests.models import SMOL, save_tiny

IN_16_BITS = "--device", "cpu", "--dtype", "bfloat16", "--kv-blocks", 400
RECOMPUTES = """
import sys

if sys.orig_argv[-2:] == ["kvferry.launcher", "instance"]:
    from msgspec.structs import replace

    from kvferry.engines.settings import EngineSettings

    def with_batching(self, capacity, block_bytes):
        abilities = capacity.abilities - {"kv"}
        return replace(capacity, abilities=abilities, recompute_reason="a test said so")

    EngineSettings.with_batching = with_batching
"""


def test_it_passes_on_a_recurrent_model_in_16_bits_and_prints_the_pause_and_the_speed(tmp_path):
    save_tiny(tmp_path / "model", "qwen3.5", max_position_embeddings=4096)
    done, results = run_check(tmp_path, *IN_16_BITS)
    assert (done.returncode, results) == (0, ALL_OK)
    assert re.search(r"^move .* pause \d+ ms, 1 token computed", done.stdout, re.MULTILINE)
    assert re.search(r"at [\d.]+ GB/s over shm", done.stdout)


def test_it_fails_when_one_layer_of_a_copy_is_corrupted(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=4096)
    done, results = run_check(tmp_path, *IN_16_BITS, plugin=ZERO_A_LAYER)
    assert results == ALL_OK | {"move": "FAILED", "copied blocks": "FAILED"}
    assert done.returncode == 1
    assert "These checks failed: move, copied blocks." in done.stderr


def test_it_takes_the_config_of_a_server_that_is_running(tmp_path):
    (records := tmp_path / "records").write_text("theirs")
    (profile := tmp_path / "profile.yaml").write_text("base_ms: 2\nkv_blocks: 1024\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (config := tmp_path / "config.yaml").write_text(
            f"{{engine: sim, profile: {profile}, port: {taken.getsockname()[1]}, api-key: [k], "
            f"instances: 6, disaggregate: static, policy: round_robin, records: {records}}}"
        )
        done, results = run_check(tmp_path, "--config", config, model=SMOL)
    assert (done.returncode, results) == (0, ALL_OK)
    assert "on 2 instances" in done.stderr
    assert "says nothing about the model" in done.stdout
    assert records.read_text() == "theirs"


def test_the_log_and_the_status_say_why_an_instance_recomputes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RECOMPUTES)
    with Server("--engine", "sim", "--instances", 1, env=environment_with(tmp_path)) as server:
        ((id, instance),) = server.instances().items()
        assert instance["recompute_reason"] == "a test said so"
        assert re.search(f"WARNING {id}: .* as a test said so.* is recomputed", server.log)
        said = succeed("status", "--url", server.url)
        assert f"{id} recomputes a request that moves, as a test said so." in said


def test_with_upstreams_that_take_text_it_skips_what_it_cannot_compare(tmp_path):
    with stand_in("openai") as one, stand_in("openai") as two:
        flags = "--engine", "remote", "--upstream", one.url, "--upstream", two.url
        done, results = run_check(tmp_path, *flags, model=SMOL)
    assert (done.returncode, results) == (0, dict.fromkeys(ALL_OK, "skipped"))
    assert re.search(r"^move .* pause \d+ ms", done.stdout, re.MULTILINE)

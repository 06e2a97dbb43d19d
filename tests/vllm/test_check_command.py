"""`kvferry check` on real vLLM servers."""

from pathlib import Path

import pytest

from tests.harness.check import ALL_OK, ZERO_A_LAYER, run_check
from tests.models import save_tiny

PROGRAM = Path(__file__).parents[2] / ".venv-vllm/bin/vllm"
SOONER = (Path(__file__).parent / "plugins/sitecustomize.py").read_text()
CAUGHT = ALL_OK | {"move": "FAILED", "copied blocks": "FAILED"}


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [("", (0, ALL_OK)), (ZERO_A_LAYER, (1, CAUGHT))],
    ids=["sound", "corrupt"],
)
def test_it_fails_only_when_one_layer_of_a_copy_is_corrupted(
    tmp_path, monkeypatch, plugin, expected
):
    monkeypatch.setenv("FORKING_VLLM", "1")
    sizes = {"hidden_size": 256, "head_dim": 64, "vocab_size": 4096}
    save_tiny(tmp_path / "model", max_position_embeddings=4096, **sizes)
    flags = "--engine", "vllm", "--vllm-command", PROGRAM, "--kv-blocks", 200, "--max-num-seqs", 4
    done, results = run_check(tmp_path, *flags, "--", "--enforce-eager", plugin=SOONER + plugin)
    assert (done.returncode, results) == expected

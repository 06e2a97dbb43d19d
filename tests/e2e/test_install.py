"""The package works away from its checkout. Its dependencies are borrowed from this environment."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness.server import Server
from tests.models import SMOL, assert_greedy, save_tiny

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    """pip clones it, so this installs the last commit."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_kvferry_serves(tmp_path, source):
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    venv.create(home := tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps"]
    subprocess.run([*pip, source(tmp_path)], check=True, **outside)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = [home / "bin/python", "-c", "import kvferry; print(kvferry.__file__)"]
    assert subprocess.check_output(where, text=True, **outside).startswith(str(packages))
    assert (packages / "kvferry/py.typed").exists()

    network, prompt = save_tiny(tmp_path / "tiny"), [5, 6, 7]
    flags = "--tokenizer", SMOL, "--device", "cpu", "--instances", 1, "--kv-blocks", 16
    with Server(*flags, model="./tiny", program=home / "bin/kvferry", **outside) as server:
        tokens = server.tokens(prompt=prompt, max_tokens=8, ignore_eos=True)
        assert len(tokens) == 8
        assert_greedy(tokens, prompt, network)
        assert server.http.get("/dashboard").status_code == 200

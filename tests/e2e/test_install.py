"""The package works away from its checkout. Its dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.e2e.server import Server

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_kvferry_serves(tmp_path, source):
    venv.create(home := tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps"]
    subprocess.run([*pip, source(tmp_path)], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = [home / "bin/python", "-c", "import kvferry; print(kvferry.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(packages))
    with Server("--engine", "sim", program=home / "bin/kvferry", cwd=tmp_path) as server:
        assert len(server.tokens(prompt="Hello", max_tokens=3)) == 3

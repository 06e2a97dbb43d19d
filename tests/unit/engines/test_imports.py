"""An instance that computes nothing must start quickly."""

import subprocess
import sys

import pytest

HEAVY = {"torch", "transformers", "numpy", "llguidance", "huggingface_hub", "prometheus_client"}


@pytest.mark.parametrize(("engine", "unused"), [("sim", {"aiohttp"}), ("remote", set())])
def test_an_instance_without_weights_imports_no_heavy_library(engine, unused):
    source = f"import sys, kvferry.instance.main, kvferry.engines.{engine}.kind"
    imported = subprocess.check_output(
        [sys.executable, "-c", f"{source}; print(*sys.modules)"], text=True
    ).split()
    assert (HEAVY | unused).intersection(imported) == set()

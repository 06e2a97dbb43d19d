"""These tests need a CUDA device, and no network. KVFERRY_TEST_DEVICE=cpu runs them without one."""

import os

import pytest

_FIGURES = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def device():
    import torch

    chosen = torch.device(os.environ.get("KVFERRY_TEST_DEVICE", "cuda:0"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.fail(
            f"torch {torch.__version__} finds no CUDA device. "
            "Set KVFERRY_TEST_DEVICE=cpu to try these tests without one.",
            pytrace=False,
        )
    return chosen


@pytest.fixture(autouse=True)
def _own_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def figures(request):
    """Lines that are printed after the tests."""
    return request.config.stash.setdefault(_FIGURES, [])


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, []):
        terminalreporter.write_line(line)

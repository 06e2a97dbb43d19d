"""These tests need a CUDA device, and no network. KVFERRY_TEST_DEVICE=cpu runs them without one."""

import os

import pytest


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

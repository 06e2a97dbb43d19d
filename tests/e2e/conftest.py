import pytest


@pytest.fixture(scope="session")
def sim_flags(tmp_path_factory):
    """A sim engine that is slow enough to catch a request in flight."""
    profile = tmp_path_factory.mktemp("profile") / "slow.yaml"
    profile.write_text("base_ms: 10\nkv_blocks: 1024\n")
    return "--engine", "sim", "--profile", profile

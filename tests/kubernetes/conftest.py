import os

import pytest

from tests.harness.roles import copy_smol, save_sim_adapter
from tests.harness.server import Server
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.images import build_images
from tests.kubernetes.node.main import NAMESPACE
from tests.kubernetes.release import Release

_BLOCKS = "kv_blocks: 8192\n"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Its one namespace admits only pods that meet the Pod Security Standard `restricted`."""
    if os.environ.get("KUBERNETES_TEST_NETWORK") != "own":
        pytest.fail("These tests change their network. Run them with `./run test kubernetes`.")
    cluster = ControlPlane(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        cluster.kubectl("create", "namespace", NAMESPACE)
        labels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        cluster.kubectl("label", "namespace", NAMESPACE, *labels)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="session")
def installed(cluster):
    weights = cluster.folder / "claims" / "weights"
    copy_smol(weights / "smol")
    copy_smol(weights / "tuned", added_token="<tuned>")
    for value, name in enumerate(("sql", "sql-tuned", "mine")):
        save_sim_adapter(weights / name, value)
    (weights / "profile.yaml").write_text(f"base_ms: 40\n{_BLOCKS}")
    build_images(cluster.folder)
    cluster.start_node()
    (release := Release(cluster)).install()
    return release


@pytest.fixture
def release(installed):
    """It prints what the pods logged during the test, which must hold no traceback."""
    logs = installed.cluster.folder / "logs"
    earlier = {file: file.read_text() for file in logs.iterdir()}
    yield installed
    new = {file: file.read_text().removeprefix(earlier.get(file, "")) for file in logs.iterdir()}
    print(*(f"--- {file.name}\n{text}" for file, text in sorted(new.items()) if text), sep="\n")
    assert [file.name for file, text in new.items() if "Traceback" in text] == []


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A server outside Kubernetes, whose steps take no time."""
    (profile := tmp_path_factory.mktemp("profile") / "instant.yaml").write_text(
        f"base_ms: 0\n{_BLOCKS}"
    )
    with Server("--engine", "sim", "--profile", profile, "--instances", 1) as server:
        yield server

"""Mistakes in the flags of `scheduler`, `gateway` and `instance`."""

import socket

import pytest

from tests.harness.server import kvferry

JOIN = "--scheduler 127.0.0.1:1"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("gateway", "--scheduler is missing"),
        ("gateway --scheduler localhost", "--scheduler must be HOST:PORT"),
        ("gateway --scheduler http://localhost:7400", "--scheduler must be HOST:PORT"),
        (f"gateway ./absent {JOIN} --port 0", "./absent isn't a folder"),
        ("scheduler --min-instances 0", "needs `kvferry serve`"),
        ("scheduler --listen 7400", "--listen must be HOST:PORT"),
        ("scheduler --listen 127.0.0.1:TAKEN", "Choose another --listen"),
        ("scheduler --min-instances 3 --max-instances 2", "more than --max-instances"),
        (f"instance m {JOIN} --engine remote --unit-size 2", "--unit-size isn't for"),
        (f"instance m {JOIN} --engine remote --upstream dns+https://a:1", "can't use HTTPS"),
        ("serve m --engine remote --upstream dns+http://a..b:1", "isn't a valid host name"),
        (f"instance m {JOIN} --advertise-address a/b", "--advertise-address must be"),
    ],
)
def test_a_mistake_is_named(tmp_path, command, named):
    (secret := tmp_path / "secret").write_text("0123456789abcdef")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = command.replace("TAKEN", str(taken.getsockname()[1]))
        result = kvferry(*command.split(), "--cluster-secret-file", str(secret))
    assert (result.returncode, named in result.stderr) == (2, True), result.stderr


def test_a_role_needs_the_clusters_secret():
    result = kvferry("scheduler")
    assert (result.returncode, "needs --cluster-secret-file" in result.stderr) == (2, True)

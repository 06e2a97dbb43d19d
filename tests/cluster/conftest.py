import socket

import pytest

from tests.cluster.nodes import Nodes


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    if {name for _, name in socket.if_nameindex()} - {"lo", "head"}:
        pytest.exit("Ray must have no way out. Run these tests with `./run test cluster`.", 2)


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        yield nodes

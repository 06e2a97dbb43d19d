import pytest

from tests.stores.servers import Redis, Vineyard

KINDS = [
    pytest.param(kind, marks=pytest.mark.xdist_group(kind.__name__), id=kind.__name__)
    for kind in (Redis, Vineyard)
]


@pytest.fixture(scope="module", params=KINDS)
def store(request, tmp_path_factory):
    """It isn't running yet."""
    with request.param(tmp_path_factory.mktemp("store")) as server:
        yield server

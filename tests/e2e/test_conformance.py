"""The conformance suite on sim and on stand-ins. The other engines have it in their own files."""

import pytest

from tests.conformance import Conformance
from tests.e2e.server import Server
from tests.e2e.upstream import KillsTheUpstream, remote, stand_in


class TestSim(Conformance):
    length = 100

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, sim_flags):
        with Server(*sim_flags) as server:
            yield server


class TestStandIns(KillsTheUpstream, Conformance):
    @pytest.fixture(scope="class", params=["sglang", "bladellm"])
    @classmethod
    def server(cls, request):
        upstreams = [stand_in(request.param, "secret") for _ in range(2)]
        kind = ["--upstream-kind", "bladellm"] * (request.param == "bladellm")
        with remote(upstreams, "--upstream-api-key", "secret", *kind) as server:
            yield server

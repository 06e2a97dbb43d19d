"""The conformance suite on sim and on stand-ins. The other engines have it in their own files."""

import pytest

from tests.conformance import Conformance
from tests.harness.in_process import InProcessServer
from tests.harness.upstream import KillsTheUpstream, remote, stand_in


class TestSim(Conformance):
    length = 100

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, sim_flags):
        with InProcessServer(*sim_flags) as server:
            yield server


class TestStandIns(KillsTheUpstream, Conformance):
    @pytest.fixture(scope="class", params=["sglang", "bladellm"])
    @classmethod
    def server(cls, request):
        upstreams = [stand_in(request.param, "secret") for _ in range(2)]
        flags = ["--upstream-kind", "bladellm"] * (request.param == "bladellm")
        with remote(
            upstreams, "--upstream-api-key", "secret", *flags, kind=InProcessServer
        ) as server:
            yield server

"""The conformance suite on the sim engine. The other engines run it in their own suites."""

import pytest

from tests.conformance import Conformance
from tests.harness.in_process import InProcessServer


class TestSim(Conformance):
    length = 100

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, sim_flags):
        with InProcessServer(*sim_flags) as server:
            yield server

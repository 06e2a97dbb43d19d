import random
from itertools import count

import pytest
from msgspec.structs import replace

from kvferry.engines.settings import EngineSettings
from kvferry.ledger.records import Request
from kvferry.ledger.settings import LedgerSettings
from kvferry.protocol.messages import Sampling
from kvferry.protocol.profiles import BUILT_IN
from kvferry.scheduler.settings import SchedulerSettings
from kvferry.simulator.world import VOCAB_SIZE, World, WorldSettings


class StoryWorld(World):
    """A world with the words that tests tell their stories in."""

    def __init__(
        self,
        instances="ab",
        gateways="g",
        policy="ferry",
        scheduling=None,
        requests=None,
        engine=None,
        **profile,
    ):
        settings = WorldSettings(
            replace(BUILT_IN["a10-7b"], **profile),
            policy,
            SchedulerSettings(**scheduling or {}),
            LedgerSettings(**requests or {}),
            engine=EngineSettings(**engine or {}),
        )
        super().__init__(settings, instances, gateways)
        self._ids = count()

    def submit(self, prompt_tokens=500, output_tokens=60, *, prompt=None, gateway="g", **fields):
        number = next(self._ids)
        prompt = prompt or random.Random(number).choices(range(VOCAB_SIZE), k=prompt_tokens)
        sampling = Sampling(max_tokens=output_tokens, seed=number)
        return self.open(Request(f"r{number}", prompt, sampling, **fields), gateway)

    def running(self, *args, **kwargs):
        ledger = self.submit(*args, **kwargs)
        self.run_until(lambda: len(ledger.output) >= 3)
        return ledger

    def migration_answer(self, ledger, to=None):
        self.migrate(ledger, to)
        self.run_until(lambda: ledger.request.id in self.migrations)
        return self.migrations[ledger.request.id]

    def assert_all_finish_undisturbed(self, *ledgers, settle_s=1):
        """`settle_s` is shorter than any lease, so a backstop can't hide a leak."""
        self.run_until(lambda: all(ledger.end for ledger in ledgers))
        for ledger in ledgers:
            assert ledger.end == "length"
            assert ledger.output == self.undisturbed(ledger.request)
        self.run_until(lambda: not self.leftovers(), within_s=settle_s)
        assert all(self.endings[ledger.request.id] == 1 for ledger in ledgers)


@pytest.fixture
def make_world():
    return StoryWorld


@pytest.fixture
def world():
    return StoryWorld()

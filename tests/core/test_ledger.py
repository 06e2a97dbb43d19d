import pytest

from kvferry.ledger.ledgers import Ledgers
from kvferry.ledger.records import Request
from kvferry.ledger.settings import LedgerSettings
from kvferry.protocol.messages import (
    SCHEDULER,
    VERSION,
    Hello,
    Output,
    Place,
    Recall,
    Refused,
    Release,
    Settled,
)
from kvferry.protocol.roles import Send
from kvferry.protocol.terms import Capacity, Delta, InstanceInfo, Reason, Sampling


@pytest.fixture
def gateway():
    ledgers = Ledgers("model", LedgerSettings())
    for name in "ab":
        ledgers.handle(
            name, Hello(VERSION, "", name, InstanceInfo(Capacity(9, 4, 1, 9, 9), name)), 0
        )
    ledgers.open(Request("r", [1, 2, 3], Sampling(max_tokens=9)), 0)
    ledgers.handle(SCHEDULER, Place("r", 1, "a", stays=False), 0)
    return ledgers


def say(gateway, attempt, index, token):
    gateway.handle("a", Output([Delta("r", attempt, index, [token], None)]), 0)


def test_a_token_is_taken_only_at_the_next_index(gateway):
    for index, token in [(0, 10), (0, 66), (2, 66), (1, 11)]:
        say(gateway, 1, index, token)
    assert gateway.live["r"].output == [10, 11]


def test_a_token_is_taken_only_from_the_current_attempt(gateway):
    gateway.handle(SCHEDULER, Recall("r", 1, Reason.DRAIN), 0)
    say(gateway, 1, 0, 66)
    gateway.handle(SCHEDULER, Place("r", 2, "b", stays=False), 0)
    say(gateway, 1, 0, 66)
    say(gateway, 2, 0, 10)
    assert gateway.live["r"].output == [10]


@pytest.mark.parametrize(
    "place",
    [
        pytest.param(Place("r", 5, "b", False), id="as if it were queued"),
        pytest.param(Place("r", 5, "b", False, replaces=0), id="from an old attempt"),
        pytest.param(Place("r", 5, "z", False, replaces=1), id="out of reach"),
        pytest.param(Place("gone", 5, "b", False), id="of an ended request"),
    ],
)
def test_a_stale_placement_is_declined(gateway, place):
    assert gateway.handle(SCHEDULER, place, 0) == [Send(SCHEDULER, Settled(5, started=False))]


def test_one_migration_is_followed_at_a_time(gateway):
    gateway.handle(SCHEDULER, Place("r", 2, "b", False, replaces=1), 0)
    second = gateway.handle(SCHEDULER, Place("r", 3, "b", False, replaces=1), 0)
    assert second == [Send(SCHEDULER, Settled(3, started=False))]


def test_a_refused_attempt_is_released_in_case_the_refusal_crossed_its_run(gateway):
    assert Send("a", Release(1)) in gateway.handle("a", Refused("r", 1), 0)

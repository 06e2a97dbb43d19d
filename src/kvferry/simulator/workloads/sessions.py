"""Sessions as a closed-loop workload: a turn arrives only after the one before it has ended."""

import logging
from dataclasses import dataclass, field
from random import Random

from kvferry.observe.records import Arrival
from kvferry.protocol.errors import UsageError
from kvferry.simulator.workloads.session_files import RecordedTurn, Session

log = logging.getLogger(__name__)

_IDS_PER_SESSION = 10**7
_PAUSE_AFTER_FAILURE_S = 1.0
"""Without it, a server that refuses at once would be asked again without end."""


@dataclass(frozen=True)
class SessionWorkload:
    sessions: list[Session]
    slots: int
    """How many are played at once."""
    duration_s: float
    max_think_s: float = 60.0
    seed: int = 1


def sessions_within(sessions: list[Session], context: int | None) -> list[Session]:
    fitting = [one for one in sessions if context is None or one.longest <= context]
    if not fitting:
        raise UsageError(
            f"No session fits in a context of {context} tokens. The shortest needs "
            f"{min(session.longest for session in sessions)}."
        )
    if left_out := len(sessions) - len(fitting):
        log.warning(
            "Left out %d of %d sessions, which outgrow %d tokens.", left_out, len(sessions), context
        )
    return fitting


@dataclass
class _Play:
    """One session being played, with hash ids that no other play has."""

    number: int
    session: Session
    turns_left: int
    last: tuple[Arrival, list[int]] | None = field(default=None, repr=False)
    """The latest prompt, of which the next one is mostly a copy."""


@dataclass(frozen=True)
class DueTurn:
    arrival: Arrival
    turn: RecordedTurn
    play: _Play

    def prompt(self, number: int, salt: str = "") -> list[int]:
        tokens = self.arrival.prompt(number, salt, self.play.last)
        self.play.last = self.arrival, tokens
        return tokens


class SessionPlayer:
    """Says which turns are due, and when. Whoever sends them has the clock."""

    def __init__(self, workload: SessionWorkload) -> None:
        self._workload = workload
        # Each slot draws by itself, so its sessions don't depend on how fast any are served.
        self._draws = [Random(f"{workload.seed} {slot}") for slot in range(workload.slots)]

    def start(self) -> list[DueTurn]:
        return [turn for slot in range(self._workload.slots) for turn in self._begin(slot, 0.0)]

    def on_ended(self, ended: DueTurn, now: float, *, failed: bool) -> list[DueTurn]:
        play, now = ended.play, now + _PAUSE_AFTER_FAILURE_S * failed
        play.turns_left -= 1
        if play.turns_left:
            return self._due(play, ended.turn.then, now)
        return self._begin(play.number + self._workload.slots, now)

    def _begin(self, number: int, now: float) -> list[DueTurn]:
        session = self._draws[number % self._workload.slots].choice(self._workload.sessions)
        return self._due(_Play(number, session, len(session.turns)), session.first, now)

    def _due(self, play: _Play, indexes: tuple[int, ...], now: float) -> list[DueTurn]:
        due, offset = [], play.number * _IDS_PER_SESSION
        for turn in (play.session.turns[index] for index in indexes):
            arrival_s = now + min(turn.think_s, self._workload.max_think_s)
            if arrival_s < self._workload.duration_s:
                arrival = Arrival(
                    arrival_s,
                    turn.prompt_tokens,
                    turn.output_tokens,
                    hash_ids=tuple([offset + id for id in turn.hash_ids]),
                    hash_block_tokens=play.session.hash_block_tokens,
                    session=play.number,
                )
                due.append(DueTurn(arrival, turn, play))
        return due
